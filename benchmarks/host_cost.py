"""Time a pk.Kernel launch and the lerp and expand_as drop-ins by the clock, back to back, and print a Markdown table.

    python -m benchmarks.host_cost [--small]

The GPU is faster than the host in all of these, so each time is the host's. A drop-in's floor is an empty Python
`autograd.Function` with the same inputs, which allocates the result and the gradients, and launches once each way.
`--small` shrinks the tensors. With no GPU, it runs each call once in the emulator, and gives no times.
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import typer
from torch import Tensor

import perfkit as pk
from perfkit.device import default_device, describe
from perfkit.kernel import bind
from perfkit.ops.expand_as import expand_as
from perfkit.ops.lerp import lerp
from perfkit.plumbing.tables import table_text
from perfkit.timing import back_to_back_us

SOURCE = """
extern "C" __global__ void scale(const float* x, float* out, int count, float factor) {
  if (threadIdx.x < count) out[threadIdx.x] = factor * x[threadIdx.x];
}
"""
SCALE = pk.Kernel(SOURCE, "scale")
_REPEATS = 3
Calls = dict[str, Callable[[], object]]  # the first is the one that the others are divided by


def launches(device: torch.device, folder: Path) -> Calls:
    """Return the ways to launch one kernel with the same arguments."""
    x, out = torch.ones(32, device=device), torch.ones(32, device=device)
    (folder / "scale.cu").write_text(SOURCE)
    from_file = pk.Kernel(folder / "scale.cu", "scale")
    bound = bind(SCALE, x, out, 32, 2.0, grid=1, block=32)
    ours: Calls = {
        "pk.Kernel": lambda: SCALE(x, out, 32, 2.0, grid=1, block=32),
        "pk.Kernel from a file": lambda: from_file(x, out, 32, 2.0, grid=1, block=32),
        "a drop-in's planned launch": lambda: bound(x, out),
    }
    if device.type != "cuda":
        return ours
    import cupy

    raw = cupy.RawKernel(SOURCE, "scale")
    args = (cupy.from_dlpack(x), cupy.from_dlpack(out), np.int32(32), np.float32(2))
    return {"cupy.RawKernel": lambda: raw((1,), (32,), args), **ours}


def empty_function(
    args: Sequence[Any], shape: Sequence[int], launch: Callable[[Tensor, Tensor], object]
) -> Any:
    """Return the least that a Python op on `args` can do. `launch` takes a tensor to read and one to write."""
    shapes = [tuple(arg.shape) if torch.is_tensor(arg) and arg.requires_grad else None for arg in args]

    class Empty(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Tensor:
            out = inputs[0].new_empty(shape)
            launch(inputs[0], out)
            return out

        @staticmethod
        def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
            grads: list[Any] = [None if sizes is None else grad.new_empty(sizes) for sizes in shapes]
            launch(grad, grads[0])
            return tuple(grads)

    return Empty.apply


def steps(ours: Callable[..., Tensor], torchs: Callable[..., Tensor], *args: Any) -> Calls:
    """Return a forward and backward pass of the floors, of a drop-in and of torch's op."""
    leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
    upstream = torch.randn_like(torchs(*args))
    shape = tuple(upstream.shape)

    def step(fn: Callable[..., Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(fn(*args), leaves, upstream)

    with_kernel = empty_function(args, shape, lambda x, out: SCALE(x, out, 1, 2.0, grid=1, block=32))
    with_torch = empty_function(args, shape, lambda x, out: out.fill_(1))
    return {
        "empty Function, pk.Kernel": step(with_kernel),
        "empty Function, torch op": step(with_torch),
        "perfkit": step(ours),
        "torch": step(torchs),
    }


def workloads(device: torch.device, folder: Path, small: bool) -> dict[str, Calls]:
    def leaf(*shape: int) -> Tensor:
        return torch.randn(shape, device=device, requires_grad=True)

    image, side = (4, 7) if small else (224, 807)
    other = torch.empty(16, side, side, device=device)
    return {
        "a launch": launches(device, folder),
        "lerp, both passes": steps(lerp, torch.lerp, leaf(16, 1, 1, 1), leaf(16, 3, image, image), 0.5),
        "expand_as, both passes": steps(
            expand_as, lambda x, other: x.expand_as(other).contiguous(), leaf(16, 1, 1), other
        ),
    }


def rehearse(device: torch.device, folder: Path) -> None:
    with pk.emulate():
        for workload, calls in workloads(device, folder, small=True).items():
            for call in calls.values():
                call()
            print(f"Ran {workload}: {'; '.join(calls)}.")
    print("Emulated code is not timed.")


def main(small: bool = False) -> None:
    device, rows = default_device(), []
    if device.type != "cuda" and not small:
        raise typer.BadParameter("Timing needs a GPU. Pass --small to rehearse without one.")
    with tempfile.TemporaryDirectory() as folder:
        if device.type != "cuda":
            rehearse(device, Path(folder))
            return
        for workload, calls in workloads(device, Path(folder), small).items():
            times_us = pd.DataFrame([back_to_back_us(calls) for _ in range(_REPEATS)]).median()
            rows += [(workload, by, us, f"{us / times_us.iloc[0]:.2f}×") for by, us in times_us.items()]
    print(describe(device).provenance("Measured"), "Each ratio is to the first row of its workload.\n")
    print(table_text(pd.DataFrame(rows, columns=["workload", "by", "wall_us", "ratio"]), "pipe"))


if __name__ == "__main__":
    typer.run(main)
