"""Name the likely fault from the pattern of a wrong result. Nothing here changes a verdict."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from perfkit.checking.budget import Expected
from perfkit.checking.primitives import TF32_ROUNDOFF, finite, relative_size, rms, roundoff
from perfkit.checking.scoring import in_budgets, over_budget, wrong_elements
from perfkit.checking.tensors import dtype_name
from perfkit.plumbing.words import cell


def diagnose(name: str, got: Tensor, expected: dict[str, Expected]) -> str:
    """Return a sentence on what seems to be wrong with the result `name`, or "" if no pattern shows."""
    want = expected[name]
    errors = in_budgets(got, want)
    wrong = wrong_elements(errors)
    location = _location(wrong)
    if not got.is_floating_point():
        return location
    got = got.double()
    kind = _special_values(got, want, errors) or _mistake(name, got, expected) or _flushed(got, want, wrong)
    if kind or location:
        return f"{kind} {location}".strip()
    return _precision(got, want, errors)


def _special_values(got: Tensor, want: Expected, errors: Tensor) -> str:
    misplaced = errors.isinf()
    for mask, text in [
        (got.isnan(), "NaN where the reference has none: look for 0/0, inf - inf or unset memory"),
        (~want.truth.isfinite(), "lost the reference's NaN or inf: a min, a max or a test swallows it"),
        (got.isinf(), "inf where the truth fits the dtype: an intermediate value overflows"),
    ]:
        if count := int((mask & misplaced).sum()):
            return f"In {count:,} of {got.numel():,} elements it has {text}."
    return ""


def _mistake(name: str, got: Tensor, expected: dict[str, Expected]) -> str:
    """Name a simple mistake that would explain `got`, such as a swap, a transpose, a factor or an offset."""
    want = expected[name]

    def fits(candidate: Tensor, target: Expected = want) -> bool:
        return candidate.shape == target.truth.shape and over_budget(candidate, target) <= 1

    if not got.any():
        return "It is all zeros."
    for other, target in expected.items():
        comparable = (target.dtype, target.truth.device) == (want.dtype, got.device)
        if other != name and comparable and fits(got, target):
            return f"It matches {other}: the two look swapped."
    if got.ndim >= 2 and fits(got.mT):
        return "It is the right result, transposed."
    if got.numel() < 4:  # any wrong number is some factor off
        return ""
    truth = finite(want.truth)
    unit = truth / rms(truth)
    factor = float((finite(got) * unit).sum() / (truth * unit).sum())
    # Once more on what is left, because in float64 those sums round by more than the budget allows.
    factor += float(((finite(got) - factor * truth) * unit).sum() / (truth * unit).sum())
    if factor and fits(got / factor):
        return f"It is the right result times a constant factor, {_factor_text(factor)}."
    offset = float(finite(got - truth).mean())
    if fits(got - offset):
        return f"It is the right result plus a constant, {cell(offset)}."
    if got.numel() <= 2**22:
        in_order = replace(want, truth=want.truth.flatten().sort().values, budget=rms(want.budget))
        if relative_size(got - truth, truth) > 0.5 and fits(got.flatten().sort().values, in_order):
            return "The right values are in the wrong places: check the indexing and the strides."
    return ""


def _factor_text(factor: float) -> str:
    """Format `factor` with enough significant digits to tell it from 1."""
    extra = -math.floor(math.log10(abs(factor - 1) or 1)) - 1
    return f"{factor:.{3 + extra}g}" if extra > 0 else cell(factor)


def _flushed(got: Tensor, want: Expected, wrong: Tensor) -> str:
    if got[wrong].any():
        return ""
    sizes = want.truth.abs()
    largest = float(sizes[wrong].max())
    if (sizes[got != 0] > largest / 2).all():
        return f"Values up to {cell(largest)} are flushed to zero."
    return "The wrong elements are all zero, as if never written."


def _location(wrong: Tensor) -> str:
    """Say where the wrong elements lie, if they are confined to a part of the tensor."""
    count, size = int(wrong.sum()), wrong.numel()
    if size < 4 or count > 0.75 * size:
        return ""
    masks = {"in flat order": wrong.flatten()}
    if wrong.squeeze().ndim > 1:
        dims = [dim for dim in range(wrong.ndim) if wrong.shape[dim] > 1]
        masks = {f"of dimension {d}": wrong.movedim(d, 0).flatten(1).any(1) for d in dims} | masks
    bands = []
    for where, hit in masks.items():
        first, last = int(hit.byte().argmax()), len(hit) - 1 - int(hit.flip(0).byte().argmax())
        for end, width in [("last", len(hit) - first), ("first", last + 1 if count > 1 else len(hit))]:
            share = width / len(hit)
            # The band must be well filled, and too narrow for scattered errors to fall into by chance.
            if share <= 0.5 and count >= 0.2 * share * size and share**count < 0.02:
                part = "tail" if end == "last" else "start"
                text = f"Only the {part} is wrong, the {end} {width:,} of {len(hit):,} {where}"
                bands.append((share, f"{text}: check the bounds of the loop or the grid."))
    if bands:
        return min(bands, key=lambda band: band[0])[1]
    if wrong.ndim >= 2:
        rows, columns = wrong.shape[-2:]
        for border in range(1, min(4, min(rows, columns) // 4 + 1)):
            share = 1 - (rows - 2 * border) * (columns - 2 * border) / (rows * columns)
            if share**count < 1e-3 and not wrong[..., border:-border, border:-border].any():
                return f"Only the border is wrong, {border} wide: check the padding and the bounds checks."
    if count <= 0.01 * size:
        return f"Only {count:,} of {size:,} elements {'is' if count == 1 else 'are'} wrong."
    return ""


def _precision(got: Tensor, want: Expected, errors: Tensor) -> str:
    """Guess the cause of an error that is spread over the whole tensor, from its size."""
    error = relative_size(got - want.truth, want.truth)
    size = f"The error is spread out, {cell(error)} of the values"
    if want.dtype == torch.float64 and 1e-9 < error < 1e-5:
        return f"{size}, as float32 would give: look for a float variable, constant or function."
    if want.dtype == torch.float32 and TF32_ROUNDOFF / 16 < error < 2 * TF32_ROUNDOFF:
        return f'{size}, as TF32 or a float16 step would give. If TF32 is meant, pass budget="tf32".'
    if want.terms >= 64 and error < 0.5:
        return (
            f"{size}, in sums of roughly {want.terms:,} terms: low-precision accumulation, or a dropped term."
        )
    if error < 300 * roundoff(want.dtype) and error < 0.25:
        return f"{size}: a step in {dtype_name(want.dtype)} loses digits, or a formula is approximate."
    return f"{size}: check the formula." if (errors > 1).sum() > 0.25 * errors.numel() else ""
