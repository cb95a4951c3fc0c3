"""Describe the pattern of a wrong result, and name a cause only where the pattern points to it.

Nothing here changes a verdict. corpus/hints.py scores these hints on the planted bugs.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from perfkit.checking.budget import Expected
from perfkit.checking.primitives import TF32_ROUNDOFF, finite, norm, relative_size, rms, roundoff
from perfkit.checking.scoring import OUTLIER, in_budgets, over_budget, score, wrong_elements
from perfkit.checking.tensors import dtype_name
from perfkit.plumbing.words import cell

CLEAR = 4  # how many times larger one size must be than another before a hint may rest on the difference
_HALVES = (torch.float16, torch.bfloat16)


def diagnose(name: str, got: Tensor, expected: dict[str, Expected]) -> str:
    """Return a sentence or two on how the result `name` is wrong, or "" if no pattern shows."""
    want = expected[name]
    errors = in_budgets(got, want)
    if not got.is_floating_point():
        return _location(errors, zeroed=False)[0]
    # An element that may have any value is no evidence.
    got = got.double().where(want.budget.isfinite(), want.truth)
    if special := _special_values(got, want, errors):
        return f"{special} {_location(errors, zeroed=False)[0]}".strip()
    if whole := _whole_tensor(name, got, expected):
        return whole
    wrong = wrong_elements(errors)
    if not got[wrong].any() and _passes_outside(got == 0, errors):
        return _flushed(got, want, errors) or _zeroed(errors)
    return (
        _small_budgets(got, want, errors) or _location(errors, zeroed=False)[0] or _spread(got, want, errors)
    )


def _special_values(got: Tensor, want: Expected, errors: Tensor) -> str:
    misplaced, truth = errors.isinf(), want.truth
    infinite = misplaced & got.isinf() & truth.isfinite()
    # A division by zero gives inf too. An overflow needs values that, with their terms, come near the dtype's limit.
    large = got.sign() * truth * want.terms > torch.finfo(want.dtype).max / 16
    cause = ": an intermediate value overflows" if large[infinite].all() else ""
    for mask, text in [
        (misplaced & got.isnan(), "has NaN where the reference has none"),
        (misplaced & got.isfinite() & ~truth.isfinite(), "swallows the reference's NaN or inf"),
        (infinite, f"has inf where the truth fits the dtype{cause}"),
    ]:
        if count := int(mask.sum()):
            return f"In {count:,} of {got.numel():,} elements it {text}."
    return ""


def _whole_tensor(name: str, got: Tensor, expected: dict[str, Expected]) -> str:
    """Describe `got` if it is a simple change of the truth, such as a swap, a transpose, a factor or an offset."""
    want = expected[name]
    if not got.any():
        return "It is all zeros."
    if got.numel() < 4:  # any wrong number is some factor off
        return ""
    truth = finite(want.truth)
    if (truth.abs() <= want.budget).all():
        return f"The right result is zero, up to rounding, and this one has an RMS of {cell(float(rms(finite(got))))}."

    def explains(candidate: Tensor, target: Expected = want) -> bool:
        """A fit must pass, and remove most of the error: near its budget, any error passes once it is a bit smaller."""
        if candidate.shape != target.truth.shape or over_budget(candidate, target) > 1:
            return False
        resolved = (target.truth.abs() > CLEAR * target.budget).sum() >= 4
        left = rms(finite(candidate - target.truth)) / rms(finite(target.truth))
        return bool(resolved and CLEAR * left < relative_size(got - truth, truth))

    for other, target in expected.items():
        comparable = (target.dtype, target.truth.device) == (want.dtype, got.device)
        if other != name and comparable and explains(got, target):
            return f"It matches {other}, as if the two were swapped."
    if got.ndim >= 2 and explains(got.mT):
        return "It is the right result, transposed."
    factor = _slope(finite(got), truth)
    # Once more on what is left, because in float64 those sums round by more than the budget allows.
    factor += _slope(finite(got) - factor * truth, truth)
    if factor and explains(got / factor):
        return f"It is the right result times a constant factor, {_factor_text(factor)}."
    offset = float(finite(got - truth).mean())
    # A large constant makes the result round more coarsely than the truth does.
    if explains(got - offset, replace(want, budget=want.budget + 2 * roundoff(want.dtype) * abs(offset))):
        return f"It is the right result plus a constant, {cell(offset)}."
    if got.numel() <= 2**22 and relative_size(got - truth, truth) > 0.5 and _same_values(finite(got), want):
        return "The right values are in the wrong places: check the indexing and the strides."
    return ""


def _slope(values: Tensor, truth: Tensor) -> float:
    """Return the multiple of `truth` that is nearest to `values`."""
    unit = truth / rms(truth)
    return float((values * unit).sum() / (truth * unit).sum())


def _factor_text(factor: float) -> str:
    """Format `factor` with enough significant digits to tell it from 1."""
    extra = -math.floor(math.log10(abs(factor - 1) or 1)) - 1
    return f"{factor:.{3 + extra}g}" if extra > 0 else cell(factor)


def _same_values(got: Tensor, want: Expected) -> bool:
    """Return whether `got` holds the truth's values in some order."""
    size = rms(finite(want.truth))
    truth, order = (finite(want.truth).flatten() / size).sort()
    budget = finite(want.budget).flatten()[order] / size
    error = (got.flatten() / size).sort().values - truth
    # Any two large samples of one distribution look alike once they are sorted, but their moments still differ.
    moments_agree = all((error * weight).sum().abs() <= norm(budget * weight) for weight in (1, truth))
    close = score(error.abs() / budget.clamp_min(rms(budget))).over_budget <= 1
    return moments_agree and close and bool(rms(budget) < 0.05)


def _flushed(got: Tensor, want: Expected, errors: Tensor) -> str:
    sizes, lost = finite(want.truth).abs(), (got == 0) & (errors > 1)
    if lost.sum() < 4:
        return ""
    largest = float(sizes[lost].max())
    if (sizes[got != 0] > largest / 2).all() and sizes.max() > CLEAR * largest:
        return f"Values up to {cell(largest)} are flushed to zero."
    return ""


def _zeroed(errors: Tensor) -> str:
    location, cut_short = _location(errors, zeroed=True)
    cause = ", as if never written" if cut_short else ""
    return f"The wrong elements are all zero{cause}. {location}".strip()


def _small_budgets(got: Tensor, want: Expected, errors: Tensor) -> str:
    """Where the truth cancels, so does the budget, and an ordinary error stands out with no fault in that place."""
    wrong, error = wrong_elements(errors), got - want.truth
    confined = wrong.sum() <= wrong.numel() / 10 and _passes_outside(wrong, errors)
    if confined and rms(error[wrong]) < CLEAR * rms(finite(error[~wrong])):
        return "Only elements with small budgets are wrong: their error is not much larger than the others'."
    return ""


def _passes_outside(region: Tensor, errors: Tensor) -> bool:
    """Return whether the rest is right, and not merely less wrong than `region`."""
    rest = errors[~region]
    return score(rest).over_budget <= 1 and bool((rest > CLEAR).sum() <= region.sum() / CLEAR)


def _location(errors: Tensor, zeroed: bool) -> tuple[str, bool]:
    """Say where the wrong elements lie, if all others are right, and whether a loop or a grid seems to end early."""
    wrong = wrong_elements(errors)
    count, size = int(wrong.sum()), wrong.numel()
    if size < 4 or count > 0.75 * size or not _passes_outside(wrong, errors):
        return "", False
    masks = {"in flat order": wrong.flatten()}
    if wrong.squeeze().ndim > 1:
        dims = [dim for dim in range(wrong.ndim) if wrong.shape[dim] > 1]
        masks = {f"of dimension {d}": wrong.movedim(d, 0).flatten(1).any(1) for d in dims} | masks
    # A bug often spoils whole rows, and then it is only the rows that fall anywhere by chance. A wrong tail is so
    # common that it needs no such proof.
    chances = {"last": count, "first": min(int(hit.sum()) for hit in masks.values() if not hit.all())}
    bands = []
    for where, hit in masks.items():
        first, last = int(hit.byte().argmax()), len(hit) - 1 - int(hit.flip(0).byte().argmax())
        for end, width in [("last", len(hit) - first), ("first", last + 1 if count > 1 else len(hit))]:
            share, reaches_the_end = width / len(hit), last + 1 - first > 0.75 * width
            # The band must be well filled, and too narrow for scattered errors to fall into by chance.
            is_unlikely = share ** chances[end] < 0.02
            if reaches_the_end and share <= 0.5 and count >= 0.5 * share * size and is_unlikely:
                block = first & -first  # the largest power of two whose multiples end where the tail starts
                cut_short = end == "last" and (zeroed or block > max(width, 4))
                part = "tail" if end == "last" else "start"
                text = f"Only the {part} is wrong, the {end} {width:,} of {len(hit):,} {where}"
                advice = ": check the bounds of the loop or the grid" if cut_short else ""
                bands.append((share, f"{text}{advice}.", cut_short))
    if bands:
        return min(bands, key=lambda band: band[0])[1:]
    if border := _border(wrong):
        return f"Only the border is wrong, {border} wide: check the padding and the bounds checks.", False
    for where, hit in list(masks.items())[:-1]:
        slices = int(hit.sum())
        if slices <= len(hit) / 2 and count >= max(0.75 * slices * size / len(hit), 8 * slices):
            first = int(hit.byte().argmax())
            verb = "is" if slices == 1 else "are"
            return (
                f"Only {slices:,} of the {len(hit):,} indices {where} {verb} wrong, the first being {first:,}.",
                False,
            )
    if count <= size / (2 if errors.max() > OUTLIER else 10):
        return f"Only {count:,} of {size:,} elements {'is' if count == 1 else 'are'} wrong.", False
    return "", False


def _border(wrong: Tensor) -> int:
    """Return the width of a frame that holds all wrong elements, along two of its sides at least, or else 0."""
    if wrong.ndim < 2:
        return 0
    sides = [wrong[..., 0, :], wrong[..., -1, :], wrong[..., 0], wrong[..., -1]]
    if sum(bool(side.sum() > side.numel() / 2) for side in sides) < 2:
        return 0
    widths = range(1, min(4, min(wrong.shape[-2:]) // 4 + 1))
    return next((width for width in widths if not wrong[..., width:-width, width:-width].any()), 0)


def _spread(got: Tensor, want: Expected, errors: Tensor) -> str:
    """Give the size of an error that is all over the tensor. A size alone names no cause."""
    if errors.numel() < 4 or (errors > 1).sum() < errors.numel() / 4:
        return ""
    size = relative_size(got - want.truth, want.truth)
    if _spares_many_slices(errors):
        return f"The error is {cell(size)} of the values."
    text = f"The error is spread out, {cell(size)} of the values"
    for narrow in (torch.bfloat16, torch.float16, torch.float32):
        plausible = roundoff(want.dtype) < roundoff(narrow) and 1 / 16 < size / roundoff(narrow) < CLEAR
        if plausible and torch.equal(finite(got.to(narrow).double()), finite(got)):
            return f"{text}, and every value is a {dtype_name(narrow)} number: a step rounds to that dtype."
    if experiment := _experiment(finite(got - want.truth), want, size):
        return f"{text}, as even noise in sums of roughly {want.terms:,} terms. {experiment}"
    return f"{text}."


def _spares_many_slices(errors: Tensor) -> bool:
    """Return whether, along some dimension, a quarter of the indices are right while the tensor is clearly wrong."""
    power = errors.square()
    slices = [power.movedim(dim, 0).flatten(1).mean(1) for dim in range(power.ndim) if power.ndim > 1]
    return bool(power.mean() > CLEAR**2) and any(4 * (means <= 1).sum() >= len(means) for means in slices)


def _experiment(error: Tensor, want: Expected, size: float) -> str:
    """Say how to find out whether a sum is too coarse, if the error looks like it.

    The result alone cannot tell, since a sum turns any small error in its terms into the same noise.
    """
    slope = _slope(error, finite(want.truth))
    noise = error - slope * finite(want.truth)
    has_both_signs = 10 * min((error > 0).sum(), (error < 0).sum()) > error.count_nonzero()
    if want.terms < 16 or not has_both_signs or not _is_even(finite(noise / want.budget)):
        return ""
    # Rounding to nearest leaves no trend. Tensor cores may truncate to TF32, which also shrinks the result.
    trend = abs(slope) > size * max(0.1, 4 / math.sqrt(error.numel()))
    shrunk = slope < 0 and CLEAR * rms(noise) > rms(error)
    if want.dtype == torch.float32 and 1 / 8 < size / TF32_ROUNDOFF < 2 and (shrunk or not trend):
        return (
            "To tell TF32 from an error in the terms, check it with TF32 off. "
            'If TF32 is meant, pass budget="tf32".'
        )
    within_reach = size < roundoff(want.dtype) * math.sqrt(want.terms) / 3
    if want.dtype in _HALVES and want.terms >= 1024 and within_reach and not trend:
        narrow = dtype_name(want.dtype)
        return f"To tell accumulation in {narrow} from an error in the terms, check it in float32 too."
    return ""


def _is_even(noise: Tensor) -> bool:
    """Return whether `noise` is as rounding errors are: with no outliers, and as strong in each row and column."""
    power = (noise / rms(noise)).square()
    # The kurtosis is 3 for a normal distribution, and up to 12 for a long sum. One outlier among n gives about n.
    if not power.square().mean() < min(15, max(1.5, power.numel() / 2)):
        return False
    for dim, length in enumerate(power.shape):
        if 1 < length < power.numel():
            means = power.movedim(dim, 0).flatten(1).mean(1)
            if means.std() > 0.15 + 2.5 * math.sqrt(length / power.numel()):
                return False
    return True
