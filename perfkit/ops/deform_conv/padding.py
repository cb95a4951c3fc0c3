"""Make a layer of awkward sizes into one that suits tensor cores, by adding channels and weights that are zero.

Narrow weight groups are merged into wider ones whose weights are block-diagonal. Then each run of channels, and each
group's outputs, are padded to whole vectors. `real` is always the caller's layer, and `g` the padded one.
"""

from torch import Tensor

from perfkit.ops._broadcast.dims import cdiv, ceil_pow2
from perfkit.ops.deform_conv.geometry import Geometry, fits_32_bits

_VECTOR = 8  # halves in 16 bytes
_NARROW, _MERGED = 32, 64  # channels in a weight group: those with fewer are merged, up to the second number


def padded(real: Geometry, outs_multiple: int = _VECTOR, run_multiple: int = _VECTOR) -> Geometry:
    """Return the padded layer, or `real` itself where it is not in half precision or would grow too large."""
    if real.dtype.itemsize != 2:
        return real
    g = real._replace(weight_groups=real.weight_groups // _groups_to_merge(real))
    run = min(_round_up(g.run, run_multiple), ceil_pow2(g.run))  # so three channels become four
    outs = _round_up(g.group_outs, outs_multiple) * g.weight_groups
    g = g._replace(channels=g.channels // g.run * run, outs=outs)
    return g if fits_32_bits(g) else real


def real_run(real: Geometry, g: Geometry) -> int:
    """Return how many channels in each of g's runs are not padding."""
    return real.channels // (g.channels // g.run)


def real_channels(real: Geometry, g: Geometry, x: Tensor) -> Tensor:
    """Given g's or real's channels as the last dimension, return them as [..., run, channel of the run]."""
    return x.unflatten(-1, (g.group // g.run, -1))[..., : real_run(real, g)]


def real_weights(real: Geometry, g: Geometry, matrix: Tensor) -> Tensor:
    """Given g's weights as [out, term], return real's as [g's group, merged group, out, run, *kernel, channel]."""
    merged, outs = real.weight_groups // g.weight_groups, real.group_outs
    row, term = matrix.stride()
    runs = g.channels // g.weight_groups // g.run
    shape = (g.weight_groups, merged, outs, runs, *g.kernel, real.run)
    in_row = (g.taps * g.run * term, g.kernel[1] * g.run * term, g.run * term, term)
    return matrix.as_strided(shape, (g.group_outs * row, outs * row + real.run * term, row, *in_row))


def _groups_to_merge(real: Geometry) -> int:
    """Return a number of weight groups that lie within one offset group, and together need the least padding."""
    channels = real.channels // real.weight_groups
    if channels >= _NARROW or real.group % channels:
        return 1

    def merit(count: int) -> tuple[bool, float, int]:
        width = count * channels
        return width % _NARROW == 0, width / _round_up(width, _VECTOR), width

    return max((n for n in range(1, _MERGED // channels + 1) if real.group // channels % n == 0), key=merit)


def _round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple
