"""Deformable convolution: why float16 is not faster, and whether it can be trusted."""

from perfkit.ops.deform_conv.dropin import deform_conv2d
from perfkit.ops.deform_conv.investigation import OP, OTHERS
from perfkit.ops.deform_conv.module import DeformConv2d

__all__ = ["OP", "OTHERS", "DeformConv2d", "deform_conv2d"]
