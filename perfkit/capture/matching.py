"""Decide whether two calls do the same work: by their arguments, or by their results where the functions differ."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perfkit.capture.call import ATTENTION, Call
from perfkit.cases.case import as_text
from perfkit.plumbing.torch_internals import pytree

# These change neither a result nor its cost. Whether heads are grouped shows in the shapes.
_NO_EFFECT = {"inplace", "cudnn_enable", "cudnn_enabled", "enable_gqa"}
# Two orders of summation differ by about 1e-6 in float32, and GELU differs from its tanh form by 2e-4.
_SAME_RESULT = 2e-5


@dataclass(frozen=True)
class Difference:
    name: str  # of the argument
    text: str
    harmless: bool = False  # whether a kernel does the same work in spite of it


def differences(expected: Call, found: Call) -> list[Difference]:
    """Return how the model's call, `found`, differs from the one that a case leads to."""
    ours, theirs = _comparable(expected), _comparable(found)
    harmless = {"eps", "momentum"} | ({"running_mean", "running_var"} if theirs.get("training") else set())
    result = []
    for name in {**theirs, **ours}:
        mine, other = ours.get(name), theirs.get(name)
        if name in _NO_EFFECT or (name == "momentum" and not theirs.get("training")):
            continue
        if (name not in ours and name in found.defaulted) or (
            name not in theirs and name in expected.defaulted
        ):
            continue
        if mine == other or (type(mine) is type(other) is float and math.isclose(mine, other, rel_tol=1e-6)):
            continue
        text = f"{name} is {_shown(other)} in the model and {_shown(mine)} in the Op"
        if name in harmless and name.startswith("running"):
            text = f"only {'the Op' if other is None else 'the model'} updates a {name}"
        result.append(Difference(name, text, name in harmless))
    return result


def _shown(value: Any) -> str:
    return f"a tensor of shape {as_text(value)}" if isinstance(value, tuple) else repr(value)


def _comparable(call: Call) -> dict[str, Any]:
    """Return the values, each in one spelling. A tensor's shape is a tuple, and nothing else is."""
    values, tensors = call.plain(), call.tensors
    first = next(iter(tensors.values()), None)
    for name, value in values.items():
        if name in tensors:
            values[name] = tuple(value)
        elif name == "dim" and type(value) is int and first is not None and first.dim():
            values[name] = value % first.dim()
        else:
            values[name] = single(value)
    if call.of_torch and first is not None:
        if call.name == ATTENTION and values.get("scale") is None:
            values["scale"] = (first.shape[-1] or 1) ** -0.5
        elif call.name == "rms_norm" and values.get("eps") is None and first.dtype == torch.float32:
            values["eps"] = torch.finfo(torch.float32).eps
        elif values.get("padding") == "valid":
            values["padding"] = 0
        elif values.get("padding") == "same" and type(values["dilation"]) is int:
            values["padding"] = single([values["dilation"] * (k - 1) / 2 for k in values["weight"][2:]])
    return values


def single(value: Any) -> Any:
    """Return 2 for a list such as [2, 2], which torch's ops take to mean the same."""
    repeats = (
        isinstance(value, list) and value and all(type(n) in (int, float) and n == value[0] for n in value)
    )
    return value[0] if repeats else value


def result_differences(
    reference: Callable[..., Any], args: Sequence[Any], again: Callable[[list[Tensor]], Any], call: Call
) -> list[Difference]:
    """Run the reference on `args`, and the model's function on the same tensors through `again`, and compare."""
    leaves, structure = pytree.tree_flatten(list(args))
    first = next(place for place, x in enumerate(leaves) if isinstance(x, Tensor))

    def agree(scale: float) -> bool:
        def scaled() -> list[Any]:  # a new copy for each side, which may work in place
            x = leaves[first]
            return [*leaves[:first], x * scale if x.is_floating_point() else x.clone(), *leaves[first + 1 :]]

        theirs = _first_tensor(again([x for x in scaled() if isinstance(x, Tensor)]))
        ours = _first_tensor(reference(*pytree.tree_unflatten(scaled(), structure)))
        if ours.numel() != theirs.numel():
            return False
        error = (ours.float() - theirs.reshape(ours.shape)).norm()
        return bool(error <= _SAME_RESULT * ours.float().norm())

    values = call.without(call.defaulted).settings()
    eps = {name: x for name, x in values.items() if "eps" in name}
    settings = ", ".join(f"{name}={x!r:.40}" for name, x in values.items())
    # A clamp shows only on large values, and an eps only on small ones. A matrix product has neither.
    if not agree(1) or not (call.is_product or agree(8)):
        return [
            Difference(
                "",
                f"the reference gives other values than {call.name} does"
                + (settings and f" with {settings}"),
            )
        ]
    if call.is_product or agree(1e-3):
        return []
    has = "".join(f" has {name}={x}, and it" for name, x in eps.items())
    return [
        Difference(
            "eps", f"{call.name}{has} differs from the reference on small inputs, as another eps would", True
        )
    ]


def _first_tensor(result: Any) -> Tensor:
    return next(x for x in pytree.tree_leaves(result) if isinstance(x, Tensor))
