"""An Op with an uncoalesced variant and a mended one, each with a backward pass, for tests of explanations."""

import functools

import torch

import perfkit as pk

SOURCE = """
__global__ void direct(const float* x, float* y, int n) {
  int column = blockIdx.x * 32 + threadIdx.x, row = blockIdx.y * 32 + threadIdx.y;
  y[column * n + row] = x[row * n + column];  //see <b> and @octocat
}
__global__ void tiled(const float* x, float* y, int n) {
  __shared__ float tile[32][33];
  int left = blockIdx.x * 32, top = blockIdx.y * 32;
  tile[threadIdx.y][threadIdx.x] = x[(top + threadIdx.y) * n + left + threadIdx.x];
  __syncthreads();
  y[(left + threadIdx.y) * n + top + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
"""
KERNELS = {name: pk.Kernel(SOURCE, name) for name in ("direct", "tiled")}


def launch(name, x):
    x, n = x.contiguous(), len(x)
    y = torch.empty_like(x)
    KERNELS[name](x, y, n, grid=(n // 32, n // 32), block=(32, 32))
    return y


class Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx, forward, backward, x):
        ctx.kernel = backward
        return launch(forward, x)

    @staticmethod
    def backward(ctx, gradient):
        return None, None, launch(ctx.kernel, gradient)


def transpose(forward, backward, x):
    return Transpose.apply(forward, backward, x)


def inputs(n, dtype, device):
    return (torch.randn(n, n, dtype=dtype, device=device, requires_grad=True),)


def reference(x):
    return x.t().contiguous()


def transposes(n=32, **options):
    """The baseline is uncoalesced only in its backward pass."""
    variants = {
        "direct": functools.partial(transpose, "tiled", "direct"),
        "tiled": functools.partial(transpose, "tiled", "tiled"),
    }
    usual = {"variants": variants, "peers": {}, "cases": [{"n": n}], "dtypes": ["float32"]}
    return pk.Op("transpose", inputs, reference, **usual | options)
