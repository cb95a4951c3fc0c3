"""The hard inputs, and the Op that makes them from the user's."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perfkit.cases import Case
from perfkit.checking.primitives import is_float8
from perfkit.checking.settings import seeded
from perfkit.checking.tensors import replica
from perfkit.op import Function, Op
from perfkit.plumbing.torch_internals import pytree
from perfkit.stress.sizes import Trace, is_index, tensors_in

CONTROL, AS_VARIANT = "the reference, as a control", "the reference, as a variant"
# A variant under this name is a peer, and a sweep calls a peer once, without the trials of its calling convention.
ONCE = "{}, called once"
# A warp or a block ± 1, and multiples of 8 and 64 that are no power of two. The likeliest to break a kernel lead.
AWKWARD_SIZES = (33, 1, 257, 1025, 3, 127, 1000, 192, 65, 255, 129, 4097, 31, 2, 1023, 63, 513, 2049)


@dataclass(frozen=True)
class Change:
    """`code` alters a tensor `x`. It is text, so that a printed test holds the very line that was run."""

    kind: str
    words: str
    code: str = ""

    @property
    def is_extreme(self) -> bool:
        """Whether the error budget holds for these very values only, so that a check cannot go on to others."""
        return self.kind in ("large", "shifted", "zeros", "tiny", "-inf", "ties", "huge")


_MISALIGNED = Change(
    "misaligned",
    "one element into its buffer",
    "x.data = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)",
)
_OF_FLOATS = [
    Change("large", "times 10,000", "x.mul_(1e4)"),
    Change("large", "times 100", "x.mul_(100)"),
    Change("shifted", "plus 1,450", "x.add_(1450)"),
    Change("shifted", "plus 30", "x.add_(30)"),
    Change("shifted", "minus 200", "x.sub_(200)"),
    Change("zeros", "with its first half zero", "x[: (len(x) + 1) // 2] = 0"),
    Change("zeros", "all zero", "x.zero_()"),
    Change("tiny", "times 0.001", "x.mul_(1e-3)"),
    Change("tiny", "times 1e-6", "x.mul_(1e-6)"),
    Change("-inf", "with rows that start with -inf", "x[..., : x.shape[-1] * 7 // 8] = -torch.inf"),
    Change("-inf", "with rows that end with -inf", "x[..., (x.shape[-1] + 1) // 2 :] = -torch.inf"),
    Change("-inf", "with -inf first", "x[(0,) * x.ndim] = -torch.inf"),
    Change("ties", "rounded to whole numbers", "x.round_()"),
    # Any other constant would round the same way at each step of a correct sum.
    Change("ties", "all ones", "x.fill_(1)"),
]
_REPEATED = [
    # This one keeps offsets sorted, and keeps their first and last.
    Change("repeated indices", "repeated in pairs", "x.view(-1)[1:-1:2] = x.view(-1)[:-2:2].clone()"),
    Change("repeated indices", "all equal", "x.fill_(x.max())"),
]


def changes(trace: Trace) -> Iterator[tuple[Change, tuple[str, ...]]]:
    """Yield each change that suits these arguments, with the paths of the tensors to apply it to."""
    tensors = {path: x for path, x in trace.tensors.items() if x.ndim and x.numel() and all(x.stride())}
    dense = [path for path, x in tensors.items() if x.is_contiguous()]
    floats = [path for path, x in tensors.items() if x.is_floating_point() and not is_float8(x.dtype)]
    complexes = [path for path, x in tensors.items() if x.is_complex()]
    indices = [path for path in dense if is_index(tensors[path])]
    # -100 is only the likeliest value, for a reference that could not be traced to its end.
    ignored = sorted(trace.ignored or ([-100] if trace.outputs is None else []))
    of_indices = ([] if trace.scatters else _REPEATED) + [
        Change("ignored indices", f"with {index} in every third place", f"x.view(-1)[::3] = {index}")
        for index in ignored
    ]
    of_complexes = [change for change in _OF_FLOATS if change.kind not in ("-inf", "ties")]
    groups = [(dense, [_MISALIGNED]), (floats, _OF_FLOATS), (complexes, of_complexes), (indices, of_indices)]
    for paths, chosen in groups:
        # The first argument is most often the data. Then come all together, and the others alone.
        alone = [(path,) for path in paths]
        for targets in dict.fromkeys([*alone[:1], tuple(paths), *alone[1:]] if paths else []):
            yield from ((change, targets) for change in chosen)


def derived(source: Op | Callable[[], Op]) -> Op:
    """Return the Op whose cases name a case of `source`, a change and a seed."""
    op = source if isinstance(source, Op) else source()

    def inputs(
        case: Case,
        change: Change,
        targets: Sequence[str],
        seed: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> tuple[Any, ...]:
        with seeded(device, seed):
            args = op.make(case, str(dtype).removeprefix("torch."), device)
        if targets:  # on copies, since `inputs` may hand out a tensor that it keeps
            args = pytree.tree_map_only(Tensor, lambda x: replica(x).requires_grad_(x.requires_grad), args)
        with torch.no_grad():
            for path in targets:
                _apply(change, tensors_in(args, "args")[path])
        return args

    peers = {CONTROL: _control(op)} | {ONCE.format(name): fn for name, fn in op.variants.items()}
    variants = {**op.variants, AS_VARIANT: op.reference}
    return dataclasses.replace(
        op, inputs=inputs, variants=variants, peers=peers, cases=(), small_cases=(), translate=None
    )


def _apply(change: Change, x: Tensor) -> None:
    """Alter `x`, unless that would break a property that a kernel may rightly count on."""
    if x.is_floating_point() and change.kind not in ("misaligned", "zeros") and x.unique().tolist() == [0, 1]:
        raise ValueError("A mask must hold only 0 and 1.")
    if change == _REPEATED[1] and (x.flatten().diff() >= 0).all():
        raise ValueError("These may be offsets, which must keep their first and last.")
    exec(change.code, {"torch": torch, "x": x})


def _control(op: Op) -> Function:
    """Return the reference, made to raise a FloatingPointError if it does not cope with its arguments."""

    @functools.wraps(op.reference, updated=())
    def control(*args: Any) -> Any:
        floats = [x for x in tensors_in(args).values() if x.is_floating_point() or x.is_complex()]
        masks = [(x if x.is_complex() else x.double()).isinf() for x in floats]
        ignored = list(tensors_in(op.ignore(*args)).values()) if op.ignore else []

        def require_finite(result: Tensor) -> None:
            values = result.double() if result.is_floating_point() else result
            bad = ~values.isfinite()
            for mask in ignored:
                with contextlib.suppress(RuntimeError):  # it is the mask of another result
                    bad = bad & ~mask.expand_as(bad)
            # A mask of -inf may pass through, as it does in log_softmax.
            for mask in masks:
                bad = bad & ~(mask & values.isinf()) if mask.shape == bad.shape else bad
            if bad.any():
                raise FloatingPointError("The reference gives NaN or inf.")

        for x in floats:
            if x.requires_grad:
                x.register_hook(require_finite)
        try:
            results = op.reference(*args)
        except RuntimeError:  # a reference need not exist below float32
            wider = pytree.tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, args)
            results = op.reference(*wider)
        for result in tensors_in([results, [args[position] for position in op.inplace]]).values():
            require_finite(result)
        return results

    return control
