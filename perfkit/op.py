"""`Op`: all that an investigation says about the operation it studies."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch

from perfkit.cases import Case, arguments, describe, dtype_name
from perfkit.cases.case import CALLS, RESERVED, FileCase, call_count, encodable, identity
from perfkit.cases.keys import require_known, respelled
from perfkit.cases.tensors import altered, traits
from perfkit.cases.typed import like
from perfkit.checking.arguments import argument_names
from perfkit.checking.contract import Contract, Ignore
from perfkit.checking.override import Budget, describe_override
from perfkit.fingerprint import code_hash, digest

Function = Callable[..., Any]
_SOURCE_SUFFIXES = {".py", ".cu", ".cuh", ".h", ".cpp"}


@dataclass(frozen=True, repr=False)
class Op:
    """An operation, the ways to compute it, and the cases to try them on.

    Attributes:
        inputs: takes a case's keys, then `dtype` and `device`, and returns the arguments as a tuple.
        reference: the truth. It is run in float64 if it can be. Like a variant or a peer, it may be a module.
        variants: your implementations by name. The first is the baseline.
        cases: dicts of keys for `inputs`. A case may also have a "label", a "dtype" of its own, a number of
            "model calls", and keys such as "x.strides", which docs/sweeps.md lists.
        peers: other people's implementations, to be beaten. By default, the reference.
        dtypes: for the cases that have none.
        inplace: positions of the arguments that a variant may overwrite.
        budget: overrides the error budget, as in `check`.
        contiguous_only, overwrites_upstream, ignore: declare the kernel's contract, as in `check`.
        backward_reads: takes the arguments, and returns those that any backward pass must read.
            They count towards its limit, beside the upstream gradient and the gradients written.
            By default, they are worked out from what the reference's backward pass reads.
        work: takes the arguments, and returns a dict that replaces what is counted for the limit: any of
            "read_bytes", "written_bytes", "flops" and the products' "dtype", and a dict of the same as "backward".
        small_cases: stand in for `cases` in the emulator, and wherever else those would be too slow.
        sources: files and folders that the variants depend on, and that perfkit cannot find by following their code,
            such as an extension's C++. An edit to one counts as an edit to every variant.
        recorded: a results file to show where there is no GPU, for as long as the code is the one that made it.
            It need not exist yet. For `results.json`, those with a warm cache are in `results-warm.json` beside it.
        translate: takes a case whose keys `inputs` does not, from a file or a model, and returns one whose keys it
            does. It raises a ValueError for a case that is not this Op's.
        watch: the functions and module classes that `capture` counts as calls of this Op, beside its own, or their
            dotted names. By default, the torch function that the reference calls or spells out.
    """

    name: str
    inputs: Function
    reference: Function
    variants: Mapping[str, Function]
    cases: Sequence[Case]
    _: KW_ONLY
    peers: Mapping[str, Function] | None = None
    dtypes: Sequence[torch.dtype | str] = ("float32",)
    inplace: Sequence[int] = ()
    budget: Budget = None
    contiguous_only: bool = False
    overwrites_upstream: bool = False
    ignore: Ignore | None = None
    backward_reads: Callable[..., Sequence[Any]] | None = None
    work: Callable[..., Mapping[str, Any]] | None = None
    small_cases: Sequence[Case] = ()
    sources: Sequence[str | Path] = ()
    recorded: str | Path | None = None
    translate: Callable[[dict[str, Any]], Case] | None = None
    watch: Sequence[Function | str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.variants, Mapping) or not self.variants:
            raise ValueError(f'{self.name}: variants must name at least one function, as in {{"mine": fn}}.')
        if both := set(self.variants) & set(self.peers or ()):
            raise ValueError(f"{self.name}: {min(both)!r} is both a variant and a peer. Rename one.")
        for name, fn in [("inputs", self.inputs), ("reference", self.reference), *self.functions.items()]:
            if not callable(fn):
                raise TypeError(f"{self.name}: {name} must be a function, not a {type(fn).__name__}.")
        if missing := [str(source) for source in self.sources if not Path(source).exists()]:
            raise ValueError(f"{self.name}: sources lists {missing[0]}, which does not exist.")
        if self.work is not None and not callable(self.work):
            raise TypeError(
                f"{self.name}: work must be a function of the arguments, not a {type(self.work).__name__}. "
                'Write work=lambda x: {"read_bytes": x.nbytes}.'
            )
        describe_override(self.budget)
        self.contract.describe()
        self.points(self.cases)

    def __repr__(self) -> str:
        return f"Op {self.name}: {len(self.cases)} cases; {', '.join(self.functions)}"

    @property
    def functions(self) -> dict[str, Function]:
        """The variants, then the peers."""
        peers = {"reference": self.reference} if self.peers is None else self.peers
        return {**self.variants, **{name: fn for name, fn in peers.items() if name not in self.variants}}

    @property
    def contract(self) -> Contract:
        """What the Op declares about its variants, so that the check does not hold it against them."""
        return Contract(self.contiguous_only, self.overwrites_upstream, self.ignore)

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """What `inputs` takes for the keys that a case omits."""
        parameters = inspect.signature(self.inputs).parameters.values()
        given = {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.default is not parameter.empty
        }
        return {key: value for key, value in arguments(given).items() if key != "device"}

    def identity(self, case: Case) -> str:
        """Return the case's `identity`, which is the same whether or not it spells out a default."""
        return identity({**self.defaults, **case})

    def recording(self, cache: str) -> Path | None:
        """Return the file in which results with this cache are recorded. It need not exist."""
        if not self.recorded:
            return None
        path = Path(self.recorded)
        return path if cache == "cold" else path.with_stem(f"{path.stem}-{cache}")

    def points(
        self, cases: Sequence[Case], dtypes: Sequence[torch.dtype | str] | None = None
    ) -> list[tuple[Case, str]]:
        """Each distinct case and dtype, once `inputs` is known to take them. `dtypes` overrides the cases'.

        A case that is listed twice is measured once, with both labels and the sum of its calls.
        """
        if isinstance(cases, Mapping) or not all(isinstance(case, Mapping) for case in cases):
            raise TypeError(f'{self.name}: cases must be a list of dicts, as in [{{"rows": 64}}].')
        points: dict[tuple[str, str], tuple[Case, str]] = {}
        labels: dict[tuple[str, str], dict[str, None]] = {}
        for position, given in enumerate(cases):
            try:
                case = self.fitted(given)
            except ValueError as error:
                place = given.place if isinstance(given, FileCase) else f"case {position}"
                raise ValueError(f"{self.name}: {place} ({describe(given):.300}) {error}") from None
            chosen = dtypes or ([case["dtype"]] if "dtype" in case else self.dtypes)
            names = map(dtype_name, [chosen] if isinstance(chosen, str | torch.dtype) else chosen)
            for dtype in dict.fromkeys(names):
                if (key := (identity(case), dtype)) not in points:
                    points[key] = case, dtype
                elif CALLS in (first := points[key][0]) or CALLS in case:
                    points[key] = {**first, CALLS: first.get(CALLS, 1) + case.get(CALLS, 1)}, dtype
                if case.get("label"):
                    labels.setdefault(key, {})[case["label"]] = None
        return [
            ({**case, "label": ", ".join(labels[key])} if key in labels else case, dtype)
            for key, (case, dtype) in points.items()
        ]

    def fitted(self, case: Case) -> Case:
        """Return `case` in the keys that `inputs` takes. A ValueError's text is meant to follow the case's name."""
        signature = inspect.signature(self.inputs)
        from_file = isinstance(case, FileCase)
        try:
            case = respelled(case, signature)
            if self.translate and not _takes(signature, case):
                case = {
                    **self.translate(arguments(case)),
                    **{key: case[key] for key in RESERVED if key in case},
                }
            require_known(case, signature)
            signature.bind(**_keys(case), dtype=None, device=None)
            traits(case)
            if case.get("label") is not None:
                case = {**case, "label": encodable(str(case["label"]))}
            if from_file:
                case = {**case, **{key: self._typed(key, value) for key, value in _keys(case).items()}}
            return {**case, CALLS: call_count(case[CALLS])} if CALLS in case else case
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise ValueError(
                f"does not fit inputs: {cause}. It takes {', '.join(signature.parameters)}."
            ) from None

    def _typed(self, key: str, value: Any) -> Any:
        parameter = inspect.signature(self.inputs).parameters.get(key)
        if parameter and re.search(r"\b(?:str|Literal|Any)\b", str(parameter.annotation)):
            return value
        own = [
            case
            for case in (self.defaults, *itertools.islice(self.cases, 20))
            if not isinstance(case, FileCase)
        ]
        try:
            return like(value, [case[key] for case in own if key in case])
        except ValueError as error:
            raise ValueError(f"in field {key!r}, {error}") from None

    def make(self, case: Case, dtype: str, device: torch.device) -> tuple[Any, ...]:
        """Make the arguments for a case, with the strides, dtypes and gradients that its dotted keys ask for."""
        args = self.inputs(**_keys(case), dtype=getattr(torch, dtype), device=device)
        args = tuple(args) if isinstance(args, tuple | list) else (args,)
        return altered(args, self.argument_names(len(args)), case) if traits(case) else args

    def argument_names(self, count: int) -> list[str]:
        """Return the reference's names for its arguments, or else arg0, arg1 and so on."""
        return argument_names(self.reference, count, "arg{}")

    def code_hashes(self, portable: bool = True) -> dict[str, str]:
        """Return a hash for each variant and peer, which changes when its rows might. See `fingerprint.code_hash`."""
        shared = digest(
            code_hash(self.inputs, portable=portable, lists=False),
            code_hash(
                self.reference, self.backward_reads, self.budget, tuple(self.inplace), portable=portable
            ),
        )
        if declared := self.contract.describe():
            shared = digest(shared, declared, code_hash(self.ignore, portable=portable))
        if self.work is not None:
            shared = digest(shared, code_hash(self.work, portable=portable))
        sources = digest(self.source_bytes())
        return {
            name: digest(shared, code_hash(fn, portable=portable), sources if name in self.variants else None)
            for name, fn in self.functions.items()
        }

    def source_hash(self) -> str:
        """Return a hash that changes when any variant's code does."""
        return self.variants_hash(self.code_hashes())

    def variants_hash(self, code_hashes: Mapping[str, str]) -> str:
        """Return `source_hash`, given the `code_hashes`."""
        return digest([code_hashes[name] for name in self.variants])

    def source_bytes(self) -> bytes:
        """Return the contents of `sources`."""
        return b"".join(
            path.read_bytes().replace(b"\r\n", b"\n")
            for source in map(Path, self.sources)
            for path in ([source] if source.is_file() else sorted(source.rglob("*")))
            if path == source or (path.suffix in _SOURCE_SUFFIXES and ".ipynb_checkpoints" not in path.parts)
        )


def _keys(case: Case) -> dict[str, Any]:
    return {key: value for key, value in arguments(case).items() if "." not in key}


def _takes(signature: inspect.Signature, case: Case) -> bool:
    try:
        signature.bind(**_keys(case), dtype=None, device=None)
    except TypeError:
        return False
    return True
