"""Match a case's keys to the parameters of an Op's `inputs`."""

import difflib
import inspect
from typing import Any

from perfkit.cases.case import CALLS, RESERVED, Case, arguments, is_notes_column, renamed


def respelled(case: Case, signature: inspect.Signature) -> dict[str, Any]:
    """Return `case` with its keys spelled as in `signature`, and without notes that it does not take."""
    spellings = {name.lower(): name for name in signature.parameters}
    if not _takes_any_keyword(signature):
        case = {
            key: value for key, value in case.items() if key.lower() in spellings or not is_notes_column(key)
        }
        spellings = dict.fromkeys(("calls", "count", "model_calls"), CALLS) | spellings
    foreign = {key.partition(".")[0] for key in case} - set(signature.parameters)
    return renamed(case, **{name: spellings.get(name.lower(), name) for name in foreign})


def require_known(case: Case, signature: inspect.Signature) -> None:
    """Raise a ValueError that names the keys which `signature` does not take, and says what to do with them."""
    unknown = [key for key in arguments(case) if "." not in key and key not in signature.parameters]
    if not unknown or _takes_any_keyword(signature):
        return
    free = [name for name in (*signature.parameters, *RESERVED) if name not in case and name != "device"]
    named = []
    for key in unknown:
        close = difflib.get_close_matches(key.lower(), free, n=1)
        named.append(f"{key!r} (did you mean {close[0]!r}?)" if close else repr(key))
    raise ValueError(
        f"inputs has no parameter {' or '.join(named)}. Rename or delete such a key or column. "
        "Call it 'label' if it names the case, or 'notes' if it is only commentary"
    )


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
