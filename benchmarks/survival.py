"""Show that a sweep survives its kernels on a GPU, and that a long one holds no more memory as it goes.

    python -m benchmarks.survival [PART ...] [--seconds 70]

The parts run at once, each in a process of its own, so their durations mean little.
`--device cpu` rehearses them, with stand-ins for the kernels.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import psutil
import torch
import typer
from torch import Tensor

import perfkit as pk
from perfkit.results.rows import Cause
from perfkit.sweep.faults import RESTART_ADVICE

SOURCE = """
__global__ void twice(const float* x, float* y, long long n, long long shift) {
  long long i = blockIdx.x * 256LL + threadIdx.x;
  if (i < n) y[i + shift] = 2 * x[i];
}

__device__ long long now_ns() {
  long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

// It ends by itself, so that it cannot hang the GPU.
__global__ void spin(const float* unused, long long ns) {
  for (long long end = now_ns() + ns; now_ns() < end;) {}
}
"""
TWICE, SPIN = pk.Kernel(SOURCE, "twice"), pk.Kernel(SOURCE, "spin")
HANG_S, TIMEOUT_S, POINTS = 30, 6, 2000
BEGAN = time.monotonic()
Say = Callable[..., None]


def good(x: Tensor, shift: int = 0) -> Tensor:
    if not x.is_cuda:
        return x * 2
    y = torch.empty(x.shape, device=x.device)
    TWICE(x.contiguous(), y, len(x), shift, grid=-(-len(x) // 256), block=256)
    return y


def illegal_address(x: Tensor) -> Tensor:
    return good(x, shift=2**40) if x.is_cuda else ctypes.CDLL(None).strlen(None)


def hang(x: Tensor) -> Tensor:
    if x.is_cuda:
        SPIN(x, HANG_S * 10**9, grid=1, block=1)
    else:
        time.sleep(HANG_S)
    return good(x)


def abort(x: Tensor) -> Tensor:
    os.abort()


def out_of_memory(x: Tensor) -> Tensor:
    return torch.empty(2**48, dtype=torch.uint8, device=x.device)


def inputs(n: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor]:
    return (torch.randn(n, dtype=dtype, device=device),)


def make_op(variants: dict[str, Any], sizes: Any = (4096,), make: Callable[..., Any] = inputs) -> pk.Op:
    return pk.Op("twice", make, lambda x: 2 * x, variants, [{"n": n} for n in sizes], peers={})


def expect(say: Say, results: pk.Results, faults: dict[str, Cause]) -> None:
    """Report whether each of `faults` crashed for that cause, and every other row is right and timed."""
    for row in results.rows:
        if row.variant in faults:
            as_expected = row.status == "crashed" and row.cause == faults[row.variant]
        else:
            as_expected = row.status == "ok" and bool(row.timings)
        timed = "".join(f"timed by {timing.method} on {row.gpu}" for timing in row.timings.values())
        say(f"{row.variant}: {row.status}, {timed or row.message[:170]}", as_expected)


def isolated(say: Say, device: str, faults: dict[Callable[..., Any], Cause]) -> None:
    variants = {"before": good, **{fn.__name__: fn for fn in faults}, "after": good}
    results = pk.sweep(make_op(variants), device=device, progress=False, isolate=True, timeout_s=TIMEOUT_S)
    expect(say, results, {fn.__name__: cause for fn, cause in faults.items()})
    if device == "cuda":
        created = torch._C._cuda_hasPrimaryContext(torch.cuda.current_device())  # type: ignore[attr-defined]
        say(f"the sweep created a CUDA context in the parent: {created}")
    total = good(torch.ones(100, device=device)).sum().item()
    say(f"a kernel in the parent afterwards gives {total:g}", total == 200)


def address(say: Say, device: str, _: float) -> None:
    cause: Cause = "gpu fault" if device == "cuda" else "process died"
    isolated(say, device, {illegal_address: cause, out_of_memory: "out of memory"})


def hanging(say: Say, device: str, _: float) -> None:
    isolated(say, device, {hang: "hang"})


def aborting(say: Say, device: str, _: float) -> None:
    isolated(say, device, {abort: "process died"})


def unisolated(say: Say, device: str, _: float) -> None:
    if device != "cuda":
        return say("a CPU has no sticky CUDA errors")
    op = make_op({"before": good, "illegal_address": illegal_address, "after": good}, (4096, 8192))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = pk.sweep(op, progress=False).rows
    outcomes = [(row.status, row.cause) for row in rows]
    expected = [("ok", None), ("crashed", "gpu fault"), *[("skipped", "gpu fault")] * 4]
    say(", ".join(row.status for row in rows), outcomes == expected)
    explained = [str(warning.message) for warning in caught if RESTART_ADVICE in str(warning.message)]
    say(f"explained {len(explained)} time: {' '.join(explained)}", len(explained) == 1)
    try:
        pk.sweep(op, progress=False)
        say("a second sweep was not refused", False)
    except RuntimeError as error:
        say(f"a second sweep: {str(error)[:120]}", RESTART_ADVICE in str(error))
    expect(say, pk.sweep(make_op({"isolated, from this process": good}), progress=False, isolate=True), {})


def memory(say: Say, device: str, seconds: float) -> None:
    """Report the bytes held as each case begins. Every case has another size, and each hundredth raises."""
    held: list[tuple[int, int, int]] = []

    def record_memory(n: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor]:
        if time.monotonic() - BEGAN > seconds:
            raise KeyboardInterrupt
        host = psutil.Process().memory_info().rss
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), host))
        return (torch.arange(n, dtype=dtype, device=device),)

    op = make_op({"mine": lambda x: x * 2 if len(x) % 100 else x[len(x)]}, make=record_memory)
    # Integers need no error budget, which is most of the cost of a small case.
    cases = [{"n": n, "dtype": "int32" if n % 10 else "float32"} for n in range(1001, 1001 + POINTS)]
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(KeyboardInterrupt):
            pk.sweep(op, cases, device=device, progress=False, checkpoint=Path(folder, "rows.json"))
        rows = pk.load(Path(folder, "rows.json")).rows
    right = sum(row.status == "ok" for row in rows)
    say(f"{len(rows):,} of {POINTS:,} points, {right:,} of them right and timed", len(rows) == POINTS)
    for place in (10, len(held) // 2, len(held) - 1):
        allocated, reserved, host = held[place]
        say(
            f"at point {place + 1:,}: {allocated:,} B allocated, {reserved:,} B reserved; host {host >> 20:,} MiB"
        )
    growth = [max(sample[kind] for sample in held[10:]) - held[10][kind] for kind in (0, 1)]
    say(f"most growth after point 11: {growth[0]:,} B allocated, {growth[1]:,} B reserved", growth == [0, 0])


PARTS = {fn.__name__: fn for fn in (memory, address, hanging, aborting, unisolated)}


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Some of: {', '.join(PARTS)}.")] = None,
    device: str = "cuda",
    seconds: Annotated[float, typer.Option(help="When the memory part stops, if it has not finished.")] = 70,
) -> None:
    parts, verdicts = parts or list(PARTS), []
    if len(parts) > 1:
        command = [sys.executable, "-m", "benchmarks.survival", f"--device={device}", f"--seconds={seconds}"]
        children = [
            subprocess.Popen([*command, part], env=os.environ | {"TQDM_DISABLE": "1"}) for part in parts
        ]
        failed = [part for part, child in zip(parts, children, strict=True) if child.wait()]
        print(f"Failed: {', '.join(failed)}" if failed else "All as expected.")
        raise typer.Exit(bool(failed))

    def say(text: str, as_expected: bool = True) -> None:
        verdicts.append(as_expected)
        print(
            f"{time.monotonic() - BEGAN:3.0f} s {parts[0]}: {'' if as_expected else 'UNEXPECTED '}{text}",
            flush=True,
        )

    PARTS[parts[0]](say, device, seconds)
    raise typer.Exit(not all(verdicts))


if __name__ == "__main__":
    typer.run(main)
