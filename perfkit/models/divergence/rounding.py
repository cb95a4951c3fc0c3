"""Decide how far a correct layer may be from the reference. docs/models.md states the rule."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from perfkit.checking.evidence import Evidence, evidence_in
from perfkit.checking.primitives import (
    accumulator,
    equal_or_nan,
    finite,
    is_dense,
    norm,
    quotient,
    round_off_bits,
)
from perfkit.checking.tensors import dtype_name, replica, unexpanded
from perfkit.plumbing import torch_internals
from perfkit.plumbing.torch_internals import TorchDispatchMode, pytree
from perfkit.plumbing.words import budgets

# The bits of a significand that a correct kernel keeps. Kernels accumulate in float32 and float64 themselves, so
# the order of a long sum costs those two some of their 24 and 53. Tensor cores may truncate to TF32.
BITS = {"float64": 47, "float32": 18, "tf32": 10, "float16": 11, "bfloat16": 8}
RMS_MARGIN, PEAK_MARGIN = 4, 8
_MASKED = -1e9  # at and below this, a value is a mask that stands for minus infinity
_HALVES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_NARROW_SUMS = ("embedding_dense_backward", "index_add", "index_put", "scatter_add")


def coarsest(precisions: Iterable[str | torch.dtype | None]) -> str:
    names = (dtype_name(given) if isinstance(given, torch.dtype) else given for given in precisions)
    return min((name for name in names if name in BITS), key=BITS.__getitem__, default="float64")


def is_plain(value: Any) -> bool:
    """Return whether `value` is a dense tensor of real numbers."""
    return is_dense(value) and not (value.is_quantized or value.is_complex() or value.is_meta)


def saturate(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `tensor` to `dtype`, clamping finite values that would overflow."""
    if not (dtype.is_floating_point and tensor.is_floating_point()):
        return tensor.to(dtype)
    largest = torch.finfo(dtype).max
    if largest < torch.finfo(tensor.dtype).max:
        tensor = tensor.clamp(-largest, largest).where(tensor.isfinite(), tensor)
    return tensor.to(dtype)


def rounded(tensor: Any, precision: str) -> Any:
    """Round a floating-point tensor to `precision`, and keep its dtype and strides."""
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
        return saturate(tensor, _HALVES[precision]).to(tensor.dtype)
    # At least one bit goes, since a reference that is as coarse as the model has errors of its own.
    dropped = max(1, 1 - round(math.log2(torch.finfo(tensor.dtype).eps)) - BITS[precision])
    return round_off_bits(tensor, dropped)


class Arithmetic(TorchDispatchMode):
    """Logs which ops run and where. Given a `precision`, it rounds what each op reads and writes instead."""

    supports_higher_order_operators = True

    def __init__(self, precision: str | None = None) -> None:
        super().__init__()
        self.precision = precision
        self.ran: set[tuple[str, torch.device, torch.dtype]] = set()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would fall back to eager, and its kernels would not be tested

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, precision = kwargs or {}, self.precision
        if not isinstance(op, torch_internals.OpOverload) or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if precision is None:
            result = op(*args, **kwargs)
            outputs = [leaf for leaf in pytree.tree_leaves(result) if is_plain(leaf)][:1]
            self.ran.update((op.name(), tensor.device, tensor.dtype) for tensor in outputs if tensor.dim())
            return result

        def coarse(tree: Any) -> Any:
            return pytree.tree_map(lambda leaf: rounded(leaf, precision), tree)

        written = [bool(arg.alias_info and arg.alias_info.is_write) for arg in torch_internals.arguments(op)]
        result = op(
            *(arg if kept else coarse(arg) for arg, kept in zip(args, written, strict=False)), **kwargs
        )
        if not any(written):
            return coarse(result)
        for tensor in filter(is_plain, pytree.tree_leaves(result)):
            tensor.copy_(coarse(tensor))
        return result


class BackwardArithmetic(Arithmetic):
    """Rounds a backward pass. Ops whose torch kernels keep a running sum in 16 bits really run in that dtype."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, half = op.name().removeprefix("aten::"), _HALVES.get(self.precision or "")
        if not (half and (name in _NARROW_SUMS or (name == "native_layer_norm_backward" and args[0].is_cpu))):
            return super().__torch_dispatch__(op, types, args, kwargs)

        def cast(tree: Any, dtype: torch.dtype) -> Any:
            return pytree.tree_map_only(
                Tensor, lambda x: saturate(x, dtype) if x.is_floating_point() else x, tree
            )

        return cast(op(*cast(args, half), **(kwargs or {})), args[0].dtype)


@dataclass(frozen=True)
class Score:
    """Holds one tensor's error and budget, both relative to the truth's RMS. `over_budget` passes up to 1."""

    error: float = 0.0
    budget: float = 0.0
    over_budget: float = 0.0
    problem: str = ""
    evidence: Evidence = "values"


def score(got: Tensor, truth: Tensor, rounded_truth: Tensor, precision: str) -> Score:
    """Score `got`. The budget comes from `rounded_truth`, the reference's result with every op rounded."""
    if got.shape != truth.shape:
        return Score(math.inf, 0, math.inf, f"has the shape {list(got.shape)}, not {list(truth.shape)}")
    if not truth.numel():
        return Score(evidence="empty")
    got, rounded_truth = got.to(truth.device), rounded_truth if rounded_truth.shape == truth.shape else truth
    if not (truth.is_floating_point() and got.is_floating_point()):
        differ, flipped = (int((x != truth).sum()) / truth.numel() for x in (got, rounded_truth))
        over = quotient(differ, RMS_MARGIN * flipped)
        return Score(differ, RMS_MARGIN * flipped, over, "has other integers" if over > 1 else "")

    limits, wide = torch.finfo(got.dtype), accumulator(truth.dtype)
    got, truth, rounded_truth = got.to(wide), truth.to(wide), saturate(rounded_truth, got.dtype).to(wide)
    evidence: Evidence = "values"
    if not (truth.abs().max() < min(limits.max, -_MASKED)) & got.isfinite().all():
        evidence = evidence_in(truth)
        masked = (truth <= _MASKED) & (got <= max(_MASKED / 2, limits.min))
        same = masked | (~truth.isfinite() & equal_or_nan(got, truth))
        got, truth, rounded_truth = (x.masked_fill(same, 0) for x in (got, truth, rounded_truth))
        if count := int((~(got.isfinite() & truth.isfinite())).sum()):
            overflows = bool((finite(truth).abs() > limits.max).any())
            problem = f"overflows {limits.dtype}" if overflows else "differs in NaN or inf"
            return Score(math.inf, 0, math.inf, f"{problem} at {count:,} of {got.numel():,} elements")

    tensors = (got - truth, finite(rounded_truth - truth), truth)
    sizes = torch.stack([size for x in tensors for size in (norm(x), x.abs().max().double())])
    error, peak_error, rounding, peak_rounding, size, peak = sizes.tolist()
    u, smallest = 2.0 ** -BITS[precision], limits.tiny * limits.eps
    budget = RMS_MARGIN * max(rounding, u / 2 * size, smallest * math.sqrt(truth.numel()))
    peak_budget = PEAK_MARGIN * max(peak_rounding, u / 2 * peak, smallest)
    over = max(quotient(error, budget), quotient(peak_error, peak_budget))
    problem = f"is {budgets(over)}× its {precision} budget" if over > 1 else ""
    return Score(quotient(error, size), quotient(budget, size) if size else 0.0, over, problem, evidence)


def distance(got: Iterable[Tensor], truth: Iterable[Tensor]) -> float:
    """Return the largest relative RMS error over pairs of tensors. A NaN or inf that the truth lacks makes it inf.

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
