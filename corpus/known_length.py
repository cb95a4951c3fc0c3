"""Workloads whose GPU time is known, because their kernels watch the GPU's own clock."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

import perfkit as pk

# %globaltimer steps by 32 ns on an H100, and by about 1 µs on older GPUs.
_SPIN = pk.Kernel(
    """
    __device__ long long now_ns() {
      long long time;
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
      return time;
    }

    __global__ void spin(const float* unused, long long ns) {
      for (long long end = now_ns() + ns; now_ns() < end;) {}
    }
    """,
    "spin",
)


class Workload(NamedTuple):
    fn: Callable[[], object]
    true_us: float
    launches: int = 1


def spin(us: float) -> None:
    """Keep the current stream busy for `us` microseconds."""
    _SPIN(_anchor(), round(us * 1000), grid=1, block=1)


@functools.cache
def _anchor() -> torch.Tensor:
    return torch.zeros(1, device="cuda")


class _SpinBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: torch.Tensor) -> torch.Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: object, grad: torch.Tensor) -> torch.Tensor:
        spin(10)
        return grad


def workloads() -> dict[str, Workload]:
    side = torch.cuda.Stream()
    x = torch.zeros(1, device="cuda", requires_grad=True)

    def on_side_stream() -> None:
        with torch.cuda.stream(side):
            spin(100)

    def slow_host() -> None:
        spin(10)
        for _ in range(2):
            time.sleep(300e-6)
            spin(10)

    return {f"{us} µs": Workload(functools.partial(spin, us), us) for us in (2, 10, 100, 1000)} | {
        "100 µs on a side stream": Workload(on_side_stream, 100),
        "3 × 10 µs, slow host between": Workload(slow_host, 30, launches=3),
        "10 µs from autograd's thread": Workload(
            lambda: torch.autograd.grad(_SpinBackward.apply(x), x, x), 10
        ),
    }
