"""Three planted bottlenecks of each kind. The comments in development.cu say what is planted in each kernel.

The rules of `pk.explain` were developed on these cases, so they do not show how it does on kernels that are new to it.
"""

# Triton reads a kernel's annotations, so its pointers and numbers have none.
# mypy: allow-untyped-defs

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from corpus.bottlenecks import Call, Planted, common
from corpus.bottlenecks.common import normal, outputs, uniform

Pair = tuple[Call, Call]
SMS = 132  # of an H100
launch = partial(common.launch, Path(__file__).with_suffix(".cu"))


def whole_numbers(device: torch.device, *shape: int) -> Tensor:
    """Return small whole numbers as floats, whose sum is exact in any order."""
    return normal(device, *shape).round_()


def strided_loads(device: torch.device, small: bool) -> Pair:
    rows, width = (256, 128) if small else (2**18, 256)
    x, (a, b) = uniform(device, rows, width), outputs(device, rows)
    return (
        launch("row_sums_by_thread", a, x, a, width, grid=rows // 256),
        launch("row_sums_by_warp", b, x, b, width, grid=rows // 8),
    )


def _transposes(slow: str, device: torch.device, small: bool) -> Pair:
    rows, columns = (64, 96) if small else (4096, 8192)
    x, (a, b) = normal(device, rows, columns), outputs(device, columns, rows)
    config: dict[str, Any] = {"grid": (columns // 32, rows // 32), "block": (32, 8)}
    return (
        launch(slow, a, x, a, rows, columns, **config),
        launch("transpose_tiled<1>", b, x, b, rows, columns, **config),
    )


def strided_stores(device: torch.device, small: bool) -> Pair:
    return _transposes("transpose_direct", device, small)


def array_of_structs(device: torch.device, small: bool) -> Pair:
    count = 1024 if small else 2**23
    particles, (a, b) = normal(device, count, 6), outputs(device, count)
    velocities = particles[:, 3:].T.contiguous()
    return (
        launch("energy_of_structs", a, particles, a, grid=count // 256),
        launch("energy_of_arrays", b, *velocities, b, grid=count // 256),
    )


def unpadded_tile(device: torch.device, small: bool) -> Pair:
    return _transposes("transpose_tiled<0>", device, small)


def _row_reductions(name: str, device: torch.device, small: bool) -> Pair:
    rows = 2 if small else 2**14
    x, (a, b) = uniform(device, rows, 4096), outputs(device, rows)
    return launch(f"{name}<1>", a, x, a, grid=rows), launch(f"{name}<0>", b, x, b, grid=rows)


def strided_reduction(device: torch.device, small: bool) -> Pair:
    return _row_reductions("tree_sums", device, small)


def counters_by_thread(device: torch.device, small: bool) -> Pair:
    rows, columns = (32, 256) if small else (128, 2**19)
    x, (a, b) = normal(device, rows, columns), outputs(device, 16, columns, dtype=torch.int32)
    return (
        launch("column_histograms<1>", a, x, a, rows, columns, grid=columns // 256),
        launch("column_histograms<0>", b, x, b, rows, columns, grid=columns // 256),
    )


def branch_by_lane(device: torch.device, small: bool) -> Pair:
    count = 2048 if small else 2**25
    x, (a, b) = uniform(device, count), outputs(device, count)
    return (
        launch("channels_by_lane", a, x, a, grid=count // 256),
        launch("channels_together", b, x, b, grid=count // 1024),
    )


def uneven_loops(device: torch.device, small: bool) -> Pair:
    """Each of 32 columns has its number of steps. The twin stores the columns apart, so that a warp's lanes agree."""
    rows = 64 if small else 2**19
    x, (a, b) = uniform(device, rows, 32), outputs(device, rows, 32)
    steps = torch.logspace(3, 9, 32, base=2, device=device).int().repeat(rows, 1)
    b = b.view(32, rows)
    return (
        launch("integrate", a, x, steps, a, grid=rows // 8),
        launch("integrate", b.T, x.T.contiguous(), steps.T.contiguous(), b, grid=rows // 8),
    )


def leader_works_alone(device: torch.device, small: bool) -> Pair:
    rows = 256 if small else 2**19
    x, (a, b) = uniform(device, rows, 128), outputs(device, rows)
    return (
        launch("epilogue_by_leader", a, x, a, grid=rows // 8),
        launch("epilogue_by_all", b, x, b, grid=rows // 256),
    )


def ring_buffer(device: torch.device, small: bool) -> Pair:
    rows, columns = 64, 256 if small else 2**19
    x, (a, b) = uniform(device, rows, columns), outputs(device, rows, columns)
    return (
        launch("filter_columns<1>", a, x, a, rows, columns, grid=columns // 256),
        launch("filter_columns<32>", b, x, b, rows, columns, grid=columns // 256),
    )


def spills(device: torch.device, small: bool) -> Pair:
    rows, columns, rounds = 40, 256 if small else 2**20, 6
    x, (a, b) = normal(device, rows, columns), outputs(device, rows, columns)
    return (
        launch("mix_bounded<8>", a, x, a, columns, rounds, grid=columns // 256),
        launch("mix_bounded<3>", b, x, b, columns, rounds, grid=columns // 256),
    )


def array_of_unknown_length(device: torch.device, small: bool) -> Pair:
    rows, columns = 48, 256 if small else 3 * 2**18
    x, (a, b) = normal(device, rows, columns), outputs(device, rows, columns)
    return (
        launch("softmax_columns<0>", a, x, a, rows, columns, grid=columns // 256),
        launch("softmax_columns<1>", b, x, b, rows, columns, grid=columns // 256),
    )


def one_address(device: torch.device, small: bool) -> Pair:
    count, blocks = (8192, 2) if small else (2**26, 8 * SMS)
    x, (a, b) = whole_numbers(device, count), outputs(device, 1)
    return (
        launch("total_by_warp", a, x, a, zero=True, grid=count // 1024),
        launch("long_row_sums", b, x, b, count // 4, zero=True, grid=blocks),
    )


def skewed_histogram(device: torch.device, small: bool) -> Pair:
    count, blocks = (8192, 1) if small else (2**24, 2 * SMS)
    keys = (2048 * uniform(device, count) ** 2).int().clamp_(max=2047)
    a, b = outputs(device, 2048, dtype=torch.int32)
    return (
        launch("histogram_global", a, keys, a, zero=True, grid=count // 256),
        launch("histogram_private", b, keys, b, count // 4, zero=True, grid=blocks, block=1024),
    )


def shared_float_atomics(device: torch.device, small: bool) -> Pair:
    return _row_reductions("row_norms", device, small)


def block_for_each_row(device: torch.device, small: bool) -> Pair:
    rows, width, splits = (2, 4096, 2) if small else (24, 2**21, 44)
    x, (a, b) = whole_numbers(device, rows, width), outputs(device, rows)
    return (
        launch("long_row_sums", a, x, a, width // 4, zero=True, grid=(1, rows), block=1024),
        launch("long_row_sums", b, x, b, width // 4, zero=True, grid=(splits, rows)),
    )


def thread_for_each_query(device: torch.device, small: bool) -> Pair:
    count, vectors = (1024, 32) if small else (30 * 1024, 2048)
    queries, samples = normal(device, count), normal(device, vectors, 4, seed=1)
    a, b = outputs(device, count)
    return (
        launch("density<1>", a, queries, samples, a, vectors, grid=count // 1024, block=1024),
        launch("density<32>", b, queries, samples, b, vectors, grid=count // 8),
    )


# Planted if a few programs loop over all of the tiles.
@triton.jit
def _relu_in_a_loop(x_ptr, out_ptr, TILES: tl.constexpr, BLOCK: tl.constexpr):
    for tile in range(TILES):
        places = (tl.program_id(0) * TILES + tile) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out_ptr + places, tl.maximum(tl.load(x_ptr + places), 0.0))


def triton_few_programs(device: torch.device, small: bool) -> Pair:
    count = 2**14 if small else 2**25
    x, (a, b) = normal(device, count), outputs(device, count)

    def relu(out: Tensor, programs: int, block: int, warps: int) -> Tensor:
        _relu_in_a_loop[(programs,)](x, out, TILES=count // (programs * block), BLOCK=block, num_warps=warps)
        return out

    return lambda: relu(a, 1 if small else 8, 8192, 32), lambda: relu(b, count // 1024, 1024, 4)


def huge_shared_memory(device: torch.device, small: bool) -> Pair:
    rows = 4 if small else 2**15
    x, (a, b) = normal(device, rows, 1024), outputs(device, rows, 1024)
    return (
        launch("reverse_rows", a, x, a, grid=rows, shared_bytes=128 * 1024),
        launch("reverse_rows", b, x, b, grid=rows, shared_bytes=4096),
    )


def many_registers(device: torch.device, small: bool) -> Pair:
    count = 4096 if small else 2**25
    x, (a, b) = normal(device, count), outputs(device, count)
    return (
        launch("scale_or_mix<1>", a, x, a, 0, 0, grid=count // 1024),
        launch("scale_or_mix<0>", b, x, b, 0, 0, grid=count // 1024),
    )


# Planted if a program is one warp: an SM holds only 32 blocks, and these end as fast as they are started.
@triton.jit
def _square(x_ptr, out_ptr, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + places)
    tl.store(out_ptr + places, x * x)


def triton_one_warp_blocks(device: torch.device, small: bool) -> Pair:
    count = 2048 if small else 2**25
    x, (a, b) = normal(device, count), outputs(device, count)

    def square(out: Tensor, block: int, warps: int) -> Tensor:
        _square[(count // block,)](x, out, BLOCK=block, num_warps=warps)
        return out

    return lambda: square(a, 128, 1), lambda: square(b, 1024, 8)


def tiny_launches(device: torch.device, small: bool) -> Pair:
    shape = (8, 256) if small else (192, 2**17)
    x, (a, b) = normal(device, *shape), outputs(device, *shape)

    # Planted: a launch for each row, which takes the host longer than the GPU.
    def slow() -> Tensor:
        for row, out in zip(x, a, strict=True):
            torch.mul(row, 2, out=out)
        return a

    return slow, lambda: torch.mul(x, 2, out=b)


def item_in_a_loop(device: torch.device, small: bool) -> Pair:
    count = 1024 if small else 2**23
    rows, (a, b) = list(normal(device, 5, count)), outputs(device, count)
    weights = uniform(device, 20, seed=1)
    on_host = weights.tolist()

    # Planted: each weight is fetched from the GPU, which then idles until the next launch.
    def slow() -> Tensor:
        a.zero_()
        for step in range(len(weights)):
            a.add_(rows[step % len(rows)], alpha=weights[step].item())
        return a

    def mended() -> Tensor:
        b.zero_()
        for step, weight in enumerate(on_host):
            b.add_(rows[step % len(rows)], alpha=weight)
        return b

    return slow, mended


def _learning_rate(step: int) -> float:
    return math.prod(1 - 1e-4 * math.cos(k / 5000) for k in range(2000 + step))


def python_between_launches(device: torch.device, small: bool) -> Pair:
    count, steps = 1024 if small else 2**24, 6
    gradient, (a, b) = normal(device, count), outputs(device, count)
    rates = [_learning_rate(step) for step in range(steps)]

    # Planted: the schedule is worked out from its start, in Python, before each launch.
    def slow() -> Tensor:
        a.zero_()
        for step in range(steps):
            a.sub_(gradient, alpha=_learning_rate(step))
        return a

    def mended() -> Tensor:
        b.zero_()
        for rate in rates:
            b.sub_(gradient, alpha=rate)
        return b

    return slow, mended


_MAKERS = {
    "uncoalesced": (strided_loads, strided_stores, array_of_structs),
    "bank conflicts": (unpadded_tile, strided_reduction, counters_by_thread),
    "divergence": (branch_by_lane, uneven_loops, leader_works_alone),
    "local memory": (ring_buffer, spills, array_of_unknown_length),
    "atomics": (one_address, skewed_histogram, shared_float_atomics),
    "too few blocks": (block_for_each_row, thread_for_each_query, triton_few_programs),
    "low occupancy": (huge_shared_memory, many_registers, triton_one_warp_blocks),
    "host": (tiny_launches, item_in_a_loop, python_between_launches),
}
CASES: list[Planted] = [
    Planted(make.__name__, kind, make) for kind, makers in _MAKERS.items() for make in makers
]
