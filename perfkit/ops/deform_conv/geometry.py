"""A deformable convolution's sizes: worked out from its arguments, checked, and packed for geometry.cuh."""

import math
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

Pair = tuple[int, int]


class Layer(NamedTuple):
    """The tensors of one call, or their gradients."""

    x: Tensor
    offset: Tensor
    weight: Tensor
    bias: Tensor | None
    mask: Tensor | None

    def readable(self) -> "Layer":
        """With values that are in memory as they are, and offsets and a mask that 32 bits reach within an image."""
        tensors: list[Any] = [None if each is None else each.resolve_neg() for each in self]
        for place in (1, 4):
            if tensors[place] is not None and _reach(tensors[place]) >= 2**32:
                tensors[place] = tensors[place].contiguous()
        return Layer(*tensors)

    def images(self, part: slice) -> "Layer":
        mask = None if self.mask is None else self.mask[part]
        return self._replace(x=self.x[part], offset=self.offset[part], mask=mask)


class Geometry(NamedTuple):
    images: int
    channels: int
    size: Pair
    outs: int  # the output's channels
    out_size: Pair
    kernel: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    weight_groups: int
    offset_groups: int
    masked: bool
    dtype: torch.dtype  # of the columns and the output

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def area(self) -> int:
        return self.out_size[0] * self.out_size[1]

    @property
    def group(self) -> int:
        """Channels that share their offsets."""
        return self.channels // self.offset_groups

    @property
    def run(self) -> int:
        """Channels that share both their offsets and their weight group."""
        return math.gcd(self.group, self.channels // self.weight_groups)

    @property
    def accumulator(self) -> torch.dtype:
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    @property
    def defines(self) -> dict[str, Any]:
        return {
            "KERNEL_H": self.kernel[0],
            "KERNEL_W": self.kernel[1],
            "GROUP": self.group,
            "MASKED": self.masked,
        }

    def pack(self, layer: Layer, x_strides: tuple[int, int, int] = (0, 0, 0)) -> bytes:
        sizes = (
            self.images,
            self.channels,
            *self.size,
            *self.out_size,
            *self.stride,
            *self.padding,
            *self.dilation,
        )
        mask_strides = (0, 0, 0, 0) if layer.mask is None else layer.mask.stride()
        return struct.pack("12iq3Iq3Iq2I", *sizes, *layer.offset.stride(), *mask_strides, *x_strides)


def measure_layer(layer: Layer, stride: Pair, padding: Pair, dilation: Pair, dtype: torch.dtype) -> Geometry:
    """The sizes, once the tensors' shapes are known to agree. The error names those that do not."""
    x, offset, weight, bias, mask = layer
    for name, tensor in (("input", x), ("offset", offset), ("weight", weight), ("mask", mask)):
        if tensor is not None and tensor.dim() != 4:
            raise _refusal(f"{name} {list(tensor.shape)} must have 4 dimensions.")
    if min(stride) < 1 or min(dilation) < 1 or min(padding) < 0:
        raise _refusal(
            f"stride {stride} and dilation {dilation} must be positive, and padding {padding} not negative."
        )

    images, channels, height, width = x.shape
    outs, shared, kernel_h, kernel_w = weight.shape
    if 0 in (channels, shared, kernel_h, kernel_w) or channels % shared or outs % (channels // shared):
        raise _refusal(
            f"weight {list(weight.shape)} does not fit input {list(x.shape)}. It must be [out channels, "
            f"{channels} / groups, kernel height, kernel width], where the groups divide both channel counts."
        )
    out_h = (height + 2 * padding[0] - dilation[0] * (kernel_h - 1) - 1) // stride[0] + 1
    out_w = (width + 2 * padding[1] - dilation[1] * (kernel_w - 1) - 1) // stride[1] + 1
    if out_h < 1 or out_w < 1:
        raise _refusal(
            f"weight {list(weight.shape)} with dilation {dilation} is larger than "
            f"input {list(x.shape)} with padding {padding}."
        )
    taps = kernel_h * kernel_w
    groups = offset.shape[1] // (2 * taps)
    if groups == 0 or channels % groups or offset.shape != (images, 2 * taps * groups, out_h, out_w):
        raise _refusal(
            f"offset {list(offset.shape)} does not fit input {list(x.shape)} and weight {list(weight.shape)}. It must "
            f"be [{images}, {2 * taps} × offset groups, {out_h}, {out_w}], where the groups divide {channels}."
        )
    if mask is not None and mask.shape != (images, taps * groups, out_h, out_w):
        raise _refusal(
            f"mask {list(mask.shape)} does not fit offset {list(offset.shape)}. "
            f"It must be {[images, taps * groups, out_h, out_w]}."
        )
    if bias is not None and bias.shape != (outs,):
        raise _refusal(
            f"bias {list(bias.shape)} does not fit weight {list(weight.shape)}. It must be [{outs}]."
        )
    return Geometry(
        images=images,
        channels=channels,
        size=(height, width),
        outs=outs,
        out_size=(out_h, out_w),
        kernel=(kernel_h, kernel_w),
        stride=stride,
        padding=padding,
        dilation=dilation,
        weight_groups=channels // shared,
        offset_groups=groups,
        masked=mask is not None,
        dtype=dtype,
    )


def require_32_bits(g: Geometry) -> None:
    """The kernels find an image with 64 bits, and a place within it with 32."""
    sides = (side + 2 * padding for side, padding in zip(g.size, g.padding, strict=True))
    pixels, points = g.size[0] * g.size[1], g.offset_groups * g.taps
    counts = (g.channels * pixels, g.area * max(g.outs, 2 * points), 16 * g.channels * g.taps)
    if max(counts) >= 2**31 or max(pixels, *sides, *g.stride, *g.dilation) >= 2**29:
        raise _refusal(
            f"an image of {[g.channels, *g.size]} with padding {g.padding} is too large. One image, its offsets and "
            "its output must each have under 2³¹ elements, and under 2²⁹ pixels. Split the map into parts."
        )


def _reach(tensor: Tensor) -> int:
    return sum(size * stride for size, stride in zip(tensor.shape[1:], tensor.stride()[1:], strict=True))


def _refusal(why: str) -> RuntimeError:
    return RuntimeError(f"deform_conv2d: {why}")
