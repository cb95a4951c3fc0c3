"""Recognize a mask, in the ways that people apply one, and say how much it leaves."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from perfkit.checking.tensors import unexpanded
from perfkit.work.calls import Call

HIDES = -9e3  # an additive mask hides a score with -inf, with the dtype's lowest value, or with about -10,000
_MOST_KEPT = 0.99  # a factor with fewer zeros than this leaves is data that happens to have some


class Mask(NamedTuple):
    """A mask that one call applies to `operand`."""

    operand: Tensor
    source: Tensor | None  # the argument that holds it
    kept: Tensor | None  # true where `operand` still matters, or None if that is not known


class Left(NamedTuple):
    """What masks leave of a batch of matrices."""

    elements: float = 1.0
    rows: float = 1.0  # the share that has any element left
    columns: float = 1.0


def mask_of(call: Call, is_data: Callable[[Tensor], bool]) -> Mask | None:
    """Return the mask that `call` applies. One that depends on data, as a ReLU's or dropout's does, is none."""
    name, args = call.name.rstrip("_"), call.args

    def mask(operand: Tensor, source: Tensor, keeps: Callable[[Tensor], Tensor]) -> Mask | None:
        if is_data(source):
            return None
        values = call.values(unexpanded(source))
        return Mask(operand, source, None if values is None else keeps(values))

    if name in ("tril", "triu"):
        device = "cpu" if args[0].is_meta else args[0].device
        ones = torch.ones(args[0].shape[-2:], dtype=torch.bool, device=device)
        return Mask(args[0], None, getattr(ones, name)(call.named.get("diagonal", 0)))
    if name == "nll_loss_forward" and (targets := call.values(args[1])) is not None:
        kept = targets[..., None] != call.named["ignore_index"]
        return None if kept.all() else Mask(args[0], None, kept)
    if name == "masked_fill":
        return mask(args[0], args[1], torch.logical_not)
    if name == "where" and len(args) == 3:
        first, second = ((is_data(x), unexpanded(x).numel() > 1) for x in args[1:])
        if first > second:
            return mask(args[1], args[0], torch.clone)
        return mask(args[2], args[0], torch.logical_not) if first < second else None
    if name in ("add", "sub", "mul") and all(isinstance(x, Tensor) and x.dim() for x in args[:2]):
        source, operand = sorted(args[:2], key=is_data)
        is_real = source.itemsize > 1 and not source.is_complex()
        if is_data(operand) and (is_real or (source.dtype, name) == (torch.bool, "mul")):
            keeps = {"add": lambda x: x > HIDES, "sub": lambda x: x < -HIDES, "mul": lambda x: x != 0}[name]
            found = mask(operand, source, keeps)
            if found and found.kept is not None and 0 < _mean(found.kept) < _MOST_KEPT:
                return found
    return None


def left_by(masks: Sequence[Tensor]) -> Left:
    """Return what is left where all of `masks` are true. They must broadcast against each other."""
    kept = torch.atleast_2d(functools.reduce(lambda a, b: a & b.to(a.device), masks))
    return Left(_mean(kept), _mean(kept.any(-1)), _mean(kept.any(-2)))


def _mean(kept: Tensor) -> float:
    return int(kept.count_nonzero()) / kept.numel() if kept.numel() else 1.0
