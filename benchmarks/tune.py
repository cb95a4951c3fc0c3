"""Tune a tiled matrix product with `pk.tune` and with Kernel Tuner, and score both by an exhaustive search.

    python -m benchmarks.tune

It needs a GPU, and `pip install kernel_tuner` for that part. Both tuners start with empty compile caches. This GPU's
limits are measured once for each machine, so that is done first and is timed apart.
"""

import argparse
import contextlib
import functools
import itertools
import os
import shutil
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

import perfkit as pk
from perfkit.plumbing.files import cache_folder
from perfkit.sweep.workers import process

SOURCE = """
#define TILE_M (BLOCK_Y * ROWS)
#define TILE_N (BLOCK_X * COLS)

// A block computes a tile of c, from slices of a and b that are DEPTH deep. A thread has ROWS x COLS elements of it.
extern "C" __global__ void __launch_bounds__(BLOCK_X * BLOCK_Y)
matmul(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c, int m, int n, int k) {
  __shared__ float a_tile[DEPTH][TILE_M + 1];  // padded, since it is written down its columns
  __shared__ float b_tile[DEPTH][TILE_N];
  const int x = threadIdx.x, y = threadIdx.y, top = blockIdx.y * TILE_M, left = blockIdx.x * TILE_N;
  float sums[ROWS][COLS] = {};
  for (int start = 0; start < k; start += DEPTH) {
    for (int i = y * BLOCK_X + x; i < TILE_M * DEPTH; i += BLOCK_X * BLOCK_Y) {
      int row = i / DEPTH, d = i % DEPTH;
      a_tile[d][row] = top + row < m && start + d < k ? a[(top + row) * k + start + d] : 0.0f;
    }
    for (int i = y * BLOCK_X + x; i < TILE_N * DEPTH; i += BLOCK_X * BLOCK_Y) {
      int d = i / TILE_N, col = i % TILE_N;
      b_tile[d][col] = left + col < n && start + d < k ? b[(start + d) * n + left + col] : 0.0f;
    }
    __syncthreads();
#pragma unroll
    for (int d = 0; d < DEPTH; d++)
#pragma unroll
      for (int i = 0; i < ROWS; i++)
#pragma unroll
        for (int j = 0; j < COLS; j++) sums[i][j] += a_tile[d][y + i * BLOCK_Y] * b_tile[d][x + j * BLOCK_X];
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < ROWS; i++)
#pragma unroll
    for (int j = 0; j < COLS; j++) {
      int row = top + y + i * BLOCK_Y, col = left + x + j * BLOCK_X;
      if (row < m && col < n) c[row * n + col] = sums[i][j];
    }
}
"""
KERNEL = pk.Kernel(SOURCE, "matmul")
SIZE = 2048
SPACE = {
    "BLOCK_X": [8, 16, 32],
    "BLOCK_Y": [4, 8, 16],
    "ROWS": [2, 4, 8],
    "COLS": [1, 2, 4, 8],
    "DEPTH": [8, 16, 32],
}
_EXHAUSTIVE_S = 15  # kept back for the last part
Setting = dict[str, int]


def fits(BLOCK_X: int, BLOCK_Y: int, ROWS: int, COLS: int, DEPTH: int) -> bool:
    shared_bytes = 4 * DEPTH * (BLOCK_Y * ROWS + 1 + BLOCK_X * COLS)
    return BLOCK_X * BLOCK_Y >= 128 and shared_bytes <= 48 * 1024


def settings() -> list[Setting]:
    every = (dict(zip(SPACE, values, strict=True)) for values in itertools.product(*SPACE.values()))
    return [setting for setting in every if fits(**setting)]


def matmul(a: Tensor, b: Tensor, **knobs: int) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    c, block = a.new_empty(m, n), (knobs["BLOCK_X"], knobs["BLOCK_Y"])
    grid = -(-n // (block[0] * knobs["COLS"])), -(-m // (block[1] * knobs["ROWS"]))
    KERNEL(a.contiguous(), b.contiguous(), c, m, n, k, grid=grid, block=block, defines=knobs)
    return c


def inputs(m: int, n: int, k: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.randn(m, k, dtype=dtype, device=device), torch.randn(k, n, dtype=dtype, device=device)


OP = pk.Op(
    "matmul",
    inputs,
    torch.matmul,
    {"tiled": matmul},
    [{"m": SIZE, "n": SIZE, "k": SIZE}],
    small_cases=[{"m": 37, "n": 70, "k": 45}],
)


def by_perfkit() -> tuple[Setting | None, float]:
    """Return the winner and the seconds, and print how long the worker spent on each kind of step."""
    spent_s: dict[str, float] = defaultdict(float)
    counts, call = Counter[str](), process._Worker.call

    def timed_call(worker: Any, job: Any, timeout_s: Any, step: Callable[..., Any], *args: Any) -> Any:
        kind = step.__name__
        if kind == "run_row":
            kind = "screened rows" if args[-1] else "full rows"
        started = time.perf_counter()
        try:
            return call(worker, job, timeout_s, step, *args)
        finally:
            spent_s[kind] += time.perf_counter() - started
            counts[kind] += 1

    started = time.perf_counter()
    with mock.patch.object(process._Worker, "call", timed_call):
        tuning = pk.tune(OP, SPACE, constraints=fits, progress=False)
    seconds = time.perf_counter() - started
    parts = [f"{kind} {spent_s[kind]:.1f} s ({count})" for kind, count in counts.items()]
    print(f"{tuning}\n\npk.tune: {seconds:.1f} s. Of that, {', '.join(parts)}.", flush=True)
    return tuning.winner, seconds


def by_kernel_tuner(a: Tensor, b: Tensor, limit_s: float) -> tuple[Setting | None, float, bool]:
    """Return the winner, the seconds, and whether it tried every setting within `limit_s`."""
    import kernel_tuner

    answer = (a.double() @ b.double()).float().cpu().numpy()
    arguments = [a.cpu().numpy(), b.cpu().numpy(), np.zeros_like(answer), *[np.int32(len(a))] * 3]
    tried: list[dict[str, Any]] = []

    def note(result: dict[str, Any]) -> int:
        """Keep each result, and end the search when time is up, which brute force has no option for."""
        tried.append(dict(result))
        if time.perf_counter() - started > limit_s:
            raise TimeoutError
        return len(tried)

    started, is_whole = time.perf_counter(), False
    with contextlib.suppress(TimeoutError):
        kernel_tuner.tune_kernel(
            "matmul",
            SOURCE,
            tuple(answer.shape),
            arguments,
            SPACE,
            block_size_names=["BLOCK_X", "BLOCK_Y"],
            grid_div_x=["BLOCK_X", "COLS"],
            grid_div_y=["BLOCK_Y", "ROWS"],
            restrictions=[
                "BLOCK_X * BLOCK_Y >= 128",
                "4 * DEPTH * (BLOCK_Y * ROWS + 1 + BLOCK_X * COLS) <= 49152",
            ],
            answer=[None, None, answer, None, None, None],
            atol=1e-2,
            lang="cupy",
            compiler_options=["--std=c++17"],
            strategy="brute_force",
            metrics={"tried": note},
            quiet=True,
        )
        is_whole = True
    seconds = time.perf_counter() - started
    parts = [
        f"{part} {sum(result[f'{part}_time'] for result in tried) / 1000:.1f} s"
        for part in ("compile", "verification", "benchmark")
    ]
    ending = "" if is_whole else ", when it was stopped"
    print(
        f"Kernel Tuner: {seconds:.1f} s for {len(tried)} of {len(settings())} settings{ending}. "
        f"Of that, {', '.join(parts)}.",
        flush=True,
    )
    best = min(tried, key=lambda result: result["time"], default=None)
    return best and {knob: int(best[knob]) for knob in SPACE}, seconds, is_whole


def score(a: Tensor, b: Tensor, winners: dict[str, Setting | None]) -> None:
    """Time every setting, and print each winner against the best."""
    started, every = time.perf_counter(), settings()
    calls = [functools.partial(matmul, a, b, **setting) for setting in every]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda call: call().shape, calls))
    times_us = [pk.measure(call, budget_s=0.1).device_us for call in calls]
    least_us = min(times_us)
    print(f"Exhaustive pk.measure: {time.perf_counter() - started:.1f} s, with a warm compile cache.")
    for name, setting in ({"the best": every[times_us.index(least_us)]} | winners).items():
        if setting:
            time_us = times_us[every.index(setting)]
            print(f"  {name}: {time_us:,.1f} µs, {time_us / least_us - 1:.2%} over the best, {setting}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--seconds", type=float, default=125, help="Kernel Tuner is stopped to end within this"
    )
    deadline = time.perf_counter() + parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.suppress(FileNotFoundError):
            shutil.copytree(cache_folder() / "limits", Path(folder, "limits"))
        os.environ.update(PERFKIT_CACHE=folder, CUPY_CACHE_DIR=f"{folder}/cupy", CUDA_CACHE_DISABLE="1")
        if not torch.cuda.is_available():
            parser.error("This needs a CUDA GPU.")
        started = time.perf_counter()
        pk.limits()
        print(
            f"{torch.cuda.get_device_name()}. Its limits took {time.perf_counter() - started:.1f} s.",
            flush=True,
        )

        ours, our_s = by_perfkit()
        winners = {"pk.tune": ours}
        a, b = inputs(SIZE, SIZE, SIZE, torch.float32, torch.device("cuda"))
        try:
            limit_s = max(deadline - time.perf_counter() - _EXHAUSTIVE_S, 1.1 * our_s)
            winners["Kernel Tuner"], their_s, is_whole = by_kernel_tuner(a, b, limit_s)
            print(
                f"It took {'' if is_whole else 'over '}{their_s / our_s:.2f}× as long as pk.tune.", flush=True
            )
        except Exception as error:  # the other parts still stand
            print(f"Kernel Tuner did not run. {type(error).__name__}: {error}", flush=True)
        score(a, b, winners)


if __name__ == "__main__":
    main()
