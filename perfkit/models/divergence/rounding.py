"""The blame rule: how far a sound layer may be from the reference. docs/models.md states it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perfkit.checking.evidence import Evidence, evidence_in
from perfkit.checking.scoring import quotient
from perfkit.checking.tensors import accumulator, dtype_name, finite, norm, replica, unexpanded
from perfkit.plumbing import torch_internals
from perfkit.plumbing.torch_internals import TorchDispatchMode, pytree
from perfkit.plumbing.words import cell

# The bits of a significand that a sound kernel keeps. Kernels add up in float32 and float64 themselves, so
# the order of a long sum costs those two some of their 24 and 53. Tensor cores may cut TF32 without rounding.
BITS = {"float64": 47, "float32": 18, "tf32": 10, "float16": 11, "bfloat16": 8}
RMS_MARGIN, PEAK_MARGIN = 4, 8
_MASKED = -1e9  # at and below this, a value is a mask that stands for minus infinity
_HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def coarsest(precisions: Iterable[str | torch.dtype | None]) -> str:
    names = (dtype_name(each) if isinstance(each, torch.dtype) else each for each in precisions)
    return min((name for name in names if name in BITS), key=BITS.__getitem__, default="float64")


def is_plain(value: Any) -> bool:
    """Whether `value` is a dense tensor of real numbers."""
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    return dense and not (value.is_nested or value.is_quantized or value.is_complex() or value.is_meta)


def fitted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` in `dtype`, with its largest number for whatever would overflow."""
    if not (dtype.is_floating_point and tensor.is_floating_point()):
        return tensor.to(dtype)
    largest = torch.finfo(dtype).max
    if largest < torch.finfo(tensor.dtype).max:
        tensor = tensor.clamp(-largest, largest).where(tensor.isfinite(), tensor)
    return tensor.to(dtype)


def rounded(tensor: Any, precision: str) -> Any:
    """A floating tensor as `precision` would hold it, in its own dtype and strides."""
    if not is_plain(tensor) or dtype_name(tensor.dtype) not in BITS:
        return tensor
    values = _rounded(tensor, precision)
    if values.stride() == tensor.stride():
        return values
    laid_out = replica(tensor)  # kernels such as attention's rely on the padding between rows
    unexpanded(laid_out).copy_(_rounded(unexpanded(tensor), precision))
    return laid_out


def _rounded(tensor: Tensor, precision: str) -> Tensor:
    if precision in _HALVES and tensor.element_size() > 2:
        return fitted(tensor, _HALVES[precision]).to(tensor.dtype)
    # At least one bit goes, since a reference that is as coarse as the model has errors of its own.
    dropped = max(1, 1 - round(math.log2(torch.finfo(tensor.dtype).eps)) - BITS[precision])
    bits = tensor.view(_INTEGERS[tensor.element_size()]) + (1 << dropped - 1)
    return bits.bitwise_and_(-1 << dropped).view(tensor.dtype)


class Arithmetic(TorchDispatchMode):
    """Notes what runs and where. Given a `precision`, it rounds what each op reads and writes to that."""

    supports_higher_order_operators = True

    def __init__(self, precision: str | None = None) -> None:
        super().__init__()
        self.precision = precision
        self.ran: set[tuple[str, torch.device, torch.dtype]] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would stand aside, and its kernels would go unjudged

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, precision = kwargs or {}, self.precision
        if not isinstance(op, torch_internals.OpOverload) or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if precision is None:
            result = op(*args, **kwargs)
            made = [each for each in pytree.tree_leaves(result) if is_plain(each)][:1]
            self.ran.update((op.name(), each.device, each.dtype) for each in made if each.dim())
            return result

        def coarse(tree: Any) -> Any:
            return pytree.tree_map(lambda each: rounded(each, precision), tree)

        written = [
            bool(each.alias_info and each.alias_info.is_write) for each in torch_internals.arguments(op)
        ]
        result = op(
            *(arg if kept else coarse(arg) for arg, kept in zip(args, written, strict=False)), **kwargs
        )
        if not any(written):
            return coarse(result)
        for each in filter(is_plain, pytree.tree_leaves(result)):
            each.copy_(coarse(each))
        return result


@dataclass(frozen=True)
class Score:
    """`error` and `budget` are shares of the RMS of the truth. `over_budget` passes up to 1."""

    error: float = 0.0
    budget: float = 0.0
    over_budget: float = 0.0
    problem: str = ""
    evidence: Evidence = "values"


def score(got: Tensor, truth: Tensor, sound: Tensor, precision: str) -> Score:
    """Judge `got` by how far from `truth` is `sound`: the reference's result with every step rounded."""
    if got.shape != truth.shape:
        return Score(math.inf, 0, math.inf, f"has the shape {list(got.shape)}, not {list(truth.shape)}")
    if not truth.numel():
        return Score(evidence="empty")
    got, sound = got.to(truth.device), sound if sound.shape == truth.shape else truth
    if not (truth.is_floating_point() and got.is_floating_point()):
        differ, flipped = (int((each != truth).sum()) / truth.numel() for each in (got, sound))
        over = quotient(differ, RMS_MARGIN * flipped)
        return Score(differ, RMS_MARGIN * flipped, over, "has other integers" if over > 1 else "")

    limits, wide = torch.finfo(got.dtype), accumulator(truth.dtype)
    got, truth, sound = got.to(wide), truth.to(wide), fitted(sound, got.dtype).to(wide)
    evidence: Evidence = "values"
    if not (truth.abs().max() < min(limits.max, -_MASKED)) & got.isfinite().all():
        evidence = evidence_in(truth)
        masked = (truth <= _MASKED) & (got <= max(_MASKED / 2, limits.min))
        same = masked | (truth.isinf() & (got == truth)) | (got.isnan() & truth.isnan())
        got, truth, sound = (each.masked_fill(same, 0) for each in (got, truth, sound))
        if count := int((~(got.isfinite() & truth.isfinite())).sum()):
            overflows = bool((finite(truth).abs() > limits.max).any())
            problem = f"overflows {limits.dtype}" if overflows else "differs in NaN or inf"
            return Score(math.inf, 0, math.inf, f"{problem} at {count:,} of {got.numel():,} elements")

    tensors = (got - truth, finite(sound - truth), truth)
    sizes = torch.stack([size for each in tensors for size in (norm(each), each.abs().max().double())])
    error, peak_error, rounding, peak_rounding, size, peak = sizes.tolist()
    u, smallest = 2.0 ** -BITS[precision], limits.tiny * limits.eps
    budget = RMS_MARGIN * max(rounding, u / 2 * size, smallest * math.sqrt(truth.numel()))
    peak_budget = PEAK_MARGIN * max(peak_rounding, u / 2 * peak, smallest)
    over = max(quotient(error, budget), quotient(peak_error, peak_budget))
    problem = f"is {cell(over)}× its {precision} budget" if over > 1 else ""
    return Score(quotient(error, size), quotient(budget, size) if size else 0.0, over, problem, evidence)


def distance(got: Iterable[Tensor], truth: Iterable[Tensor]) -> float:
    """The largest relative RMS error over pairs of tensors. A NaN or inf that the truth lacks makes it inf.

    It is NaN if every truth is NaN or empty, since then there is no error to measure.
    """
    errors = []
    for a, b in zip(got, truth, strict=False):
        if a.shape != b.shape:
            return math.inf
        a, b = a.to(b.device).double(), b.double()
        if b.isnan().all():
            continue
        counted = b.isfinite() & (b > _MASKED)
        error = float(norm((a - b).where(counted, 0)))
        errors.append(quotient(error, float(norm(b.where(counted, 0)))) if math.isfinite(error) else math.inf)
    return max(errors, default=math.nan)
