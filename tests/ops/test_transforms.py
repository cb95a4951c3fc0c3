"""The drop-ins under torch's transforms and tracers, which would miss a kernel launch."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from perfkit.ops.deform_conv import deform_conv2d
from perfkit.ops.expand_as import expand_as
from perfkit.ops.lerp import lerp


def dual(fn, x, y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, torch.ones_like(x)), y)).tangent


def compiled_jvp(fn, x, y):
    torch.compiler.reset()
    return torch.compile(lambda x: torch.func.jvp(lambda x: fn(x, y), (x,), (x,)), backend="aot_eager")(x)


def conjugated(fn, x, y):
    out = fn(x.requires_grad_(), y)
    return torch.autograd.grad((torch.complex(y, out).conj() * (1 + 2j)).real.sum(), x)


USES = {
    "grad": lambda fn, x, y: torch.func.grad(lambda x: fn(x, y).sum())(x),
    "vmap": lambda fn, x, y: torch.vmap(fn)(x, y),
    "make_fx": lambda fn, x, y: make_fx(lambda x, y: fn(x, y))(x, y)(2 * x, y),
    "forward mode": dual,
    "compiled jvp": compiled_jvp,
    "a lazily negated input": lambda fn, x, y: fn(torch.complex(x, x).conj().imag, y),
    "a lazily negated gradient": conjugated,
}


def as_convolution(convolve):
    return lambda x, y: convolve(x.reshape(1, 1, -1, 1), y.reshape(1, 1, -1, 4)).reshape(y.shape)


def deformed(x, y):
    return deform_conv2d(x * y, torch.zeros_like(y).repeat(1, 2, 1, 1), torch.full_like(y[..., :1, :1], 2))


PAIRS = {
    "deform_conv": (as_convolution(deformed), as_convolution(lambda x, y: 2 * x * y)),
    "lerp": (lambda x, y: lerp(x, y, 0.3), lambda x, y: torch.lerp(x, y, 0.3)),
    "expand_as": (expand_as, lambda x, y: x.expand_as(y).contiguous()),
}


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("op", PAIRS)
def test_it_gives_what_torch_gives(device, op, use):
    x, y = torch.randn(3, 1, device=device), torch.randn(3, 4, device=device)
    torch.testing.assert_close(*(USES[use](fn, x.clone(), y) for fn in PAIRS[op]))
