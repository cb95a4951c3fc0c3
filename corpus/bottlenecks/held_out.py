"""The held-out set: three planted bottlenecks of each kind, written without sight of `pk.explain`'s rules.

Do not tune a rule on these cases. Most kernels have no guard, so each size is a multiple of its kernel's tile.
"""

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
launch = partial(common.launch, Path(__file__).with_suffix(".cu"))


def integers(device: torch.device, low: int, high: int, *shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randint(low, high, shape, device=device, dtype=torch.int32, generator=generator)


def twins(
    name: str,
    knob: str,
    values: tuple[int, int],
    outs: tuple[Tensor, Tensor],
    before: tuple,
    after: tuple = (),
    **config: Any,
) -> Pair:
    """Return two calls that differ in one template argument. The output goes between `before` and `after`."""
    slow, mended = (
        launch(name, out, *before, out, *after, defines={knob: value}, **config)
        for out, value in zip(outs, values, strict=True)
    )
    return slow, mended


OFF_ON = (False, True)


def layer_norm_by_thread(device: torch.device, small: bool) -> Pair:
    rows, width = 256 if small else 2**18, 96
    x, gamma = normal(device, rows, width), uniform(device, width, seed=1)
    a, b = outputs(device, rows, width)
    return (
        launch("layer_norm", a, x, gamma, a, rows, width, grid=rows // 256, defines={"LANES": 1}),
        launch("layer_norm", b, x, gamma, b, rows, width, grid=rows // 8, defines={"LANES": 32}),
    )


def sobel_down_columns(device: torch.device, small: bool) -> Pair:
    side = 64 if small else 4096
    image = integers(device, 0, 256, side + 2, side + 2).to(torch.uint8)
    outs = outputs(device, side, side, dtype=torch.int16)
    return twins(
        "sobel", "ALONG_ROWS", OFF_ON, outs, (image,), (side,), grid=(side // 32, side // 8), block=(32, 8)
    )


@triton.jit
def _normalize_colours(image: tl.tensor, means: tl.tensor, out: tl.tensor, FLAT: tl.constexpr) -> None:
    # Uncoalesced: a program takes one channel of interleaved RGB. The twin's takes neighbouring values.
    program = tl.program_id(0)
    if FLAT:
        at = program * 1024 + tl.arange(0, 1024)
        channel = at % 3
        mean = tl.where(
            channel == 0, tl.load(means), tl.where(channel == 1, tl.load(means + 1), tl.load(means + 2))
        )
    else:
        at = (program // 3 * 1024 + tl.arange(0, 1024)) * 3 + program % 3
        mean = tl.load(means + program % 3)
    tl.store(out + at, (tl.load(image + at) - mean) * 4.0)


def triton_rgb_by_channel(device: torch.device, small: bool) -> Pair:
    pixels = 2048 if small else 2**23
    image, means = uniform(device, pixels, 3), uniform(device, 3, seed=1)
    a, b = outputs(device, pixels, 3)

    def call(out: Tensor, flat: bool) -> Tensor:
        _normalize_colours[(3 * pixels // 1024,)](image, means, out, FLAT=flat)
        return out

    return partial(call, a, False), partial(call, b, True)


def blelloch_scan(device: torch.device, small: bool) -> Pair:
    rows = 2 if small else 2**13
    x, outs = integers(device, 0, 100, rows, 2048), outputs(device, rows, 2048, dtype=torch.int32)
    return twins("exclusive_scan", "PADDED", OFF_ON, outs, (x,), grid=rows)


def k_means_distances(device: torch.device, small: bool) -> Pair:
    points, count, dims = (32, 64, 64) if small else (2**14, 256, 128)
    inputs = normal(device, points, dims), normal(device, count, dims, seed=1)
    outs, grid = outputs(device, points, count), (points // 16, count // 32)
    return twins("distances", "PITCH", (32, 33), outs, inputs, (count, dims), grid=grid, block=(32, 16))


def decimating_filter(device: torch.device, small: bool) -> Pair:
    count = 512 if small else 2**22
    inputs = normal(device, 2 * (count + 32)).double(), normal(device, 2, 32, seed=1).double()
    outs = outputs(device, count, dtype=torch.float64)
    return twins("decimate", "POLYPHASE", OFF_ON, outs, inputs, (2,), grid=count // 256)


def mixed_pricing_models(device: torch.device, small: bool) -> Pair:
    paths, steps = (512, 16) if small else (2**20, 365)
    is_rate = uniform(device, paths) < 0.5
    as_given = torch.arange(paths, device=device, dtype=torch.int32)
    by_model = is_rate.int().argsort(stable=True).int()
    a, b = outputs(device, paths)
    return (
        launch("price_paths", a, as_given, is_rate, a, steps, grid=paths // 256),
        launch("price_paths", b, by_model, is_rate, b, steps, grid=paths // 256),
    )


def rejection_sampling(device: torch.device, small: bool) -> Pair:
    threads, samples = (256, 8) if small else (2**19, 128)
    return twins(
        "sample_ball", "ONE_LOOP", OFF_ON, outputs(device, threads), (), (samples,), grid=threads // 256
    )


def adaptive_antialiasing(device: torch.device, small: bool) -> Pair:
    rows, samples = (2, 4) if small else (2048, 128)
    inputs = uniform(device, rows, 2048) < 0.3, uniform(device, rows, 2048, seed=1)
    return twins("antialias", "QUEUED", OFF_ON, outputs(device, rows, 2048), inputs, (samples,), grid=rows)


def top_k_of_any_k(device: torch.device, small: bool) -> Pair:
    queries, candidates, k = (256, 16, 8) if small else (2**18, 128, 8)
    scores, outs = normal(device, candidates, queries).half(), outputs(device, k, queries)
    return twins("top_k", "K", (0, k), outs, (scores,), (queries, candidates, k), grid=queries // 256)


def sha1_schedule(device: torch.device, small: bool) -> Pair:
    count = 256 if small else 2**21
    messages, outs = integers(device, 0, 2**31 - 1, 16, count), outputs(device, count, dtype=torch.int32)
    return twins("sha1", "UNROLLED", OFF_ON, outs, (messages,), (count,), grid=count // 256)


def private_code_book(device: torch.device, small: bool) -> Pair:
    words = 512 if small else 2**23
    packed = integers(device, -(2**31), 2**31 - 1, words)
    inputs = packed, uniform(device, words // 8, seed=1), normal(device, 16, seed=2)
    outs = outputs(device, words, 8, dtype=torch.bfloat16)
    return twins("dequantize", "SHARED", OFF_ON, outs, inputs, grid=words // 256)


@triton.jit
def _bias_gradient(grad: tl.tensor, out: tl.tensor, ROWS: tl.constexpr, STEPS: tl.constexpr) -> None:
    # Atomics: a program adds to the same 256 sums after only four rows. The twin's first sums 512 rows.
    cols = tl.arange(0, 256)
    sums = tl.zeros((ROWS, 256), tl.float32)
    for step in range(STEPS):
        rows = (tl.program_id(0) * STEPS + step) * ROWS + tl.arange(0, ROWS)
        sums += tl.load(grad + rows[:, None] * 256 + cols[None, :]).to(tl.float32)
    tl.atomic_add(out + cols, tl.sum(sums, axis=0), sem="relaxed")


def triton_bias_gradient(device: torch.device, small: bool) -> Pair:
    height = 512 if small else 2**18
    grad = integers(device, -4, 5, height, 256).half()
    a, b = outputs(device, 256)

    def call(out: Tensor, rows: int, steps: int) -> Tensor:
        _bias_gradient[(height // (rows * steps),)](grad, out.zero_(), ROWS=rows, STEPS=steps)
        return out

    return partial(call, a, 4, 1), partial(call, b, 32, 16)


def abs_max_by_warp(device: torch.device, small: bool) -> Pair:
    vectors, few = (2048, 2) if small else (2**24, 1024)
    x = normal(device, vectors, 4)
    a, b = outputs(device, 1)
    return (
        launch("abs_max", a, x, a, vectors, grid=vectors // 256, zero=True),
        launch("abs_max", b, x, b, vectors, grid=few, zero=True),
    )


def sparse_product_by_entry(device: torch.device, small: bool) -> Pair:
    side, entries = (16, 1024) if small else (2**17, 2**24)
    rows = integers(device, 0, side, entries).sort().values
    # The matrix is banded, so that the reads of the vector are not a second bottleneck.
    cols = ((rows + torch.arange(entries, device=device) - torch.searchsorted(rows, rows)) % side).int()
    inputs = rows, cols, normal(device, entries, seed=1).double(), normal(device, side, seed=2).double()
    outs = outputs(device, side, dtype=torch.float64)
    return twins("coo_product", "SEGMENTED", OFF_ON, outs, inputs, grid=entries // 256, zero=True)


def n_body_in_large_blocks(device: torch.device, small: bool) -> Pair:
    count, sources = (1024, 512) if small else (72 * 1024, 4096)
    inputs = uniform(device, count, 4), uniform(device, sources, 4, seed=1)
    a, b = outputs(device, count, 4)
    return (
        launch("gravity", a, *inputs, a, sources, grid=count // 1024, block=1024),
        launch("gravity", b, *inputs, b, sources, grid=count // 64, block=64),
    )


def covariance_without_split(device: torch.device, small: bool) -> Pair:
    samples, features, splits = (64, 32, 2) if small else (2**15, 64, 64)
    x, tiles = integers(device, -3, 4, samples, features).float(), features // 16
    slow, mended = (
        launch(
            "covariance",
            out,
            x,
            out,
            samples,
            features,
            grid=(tiles, tiles, depth),
            block=(16, 16),
            zero=True,
        )
        for out, depth in zip(outputs(device, features, features), (1, splits), strict=True)
    )
    return slow, mended


@triton.jit
def _gemv(
    weights: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Too few blocks: a matrix product's tile of 128 rows leaves 32 programs. The twin's tile has 4 rows.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((ROWS, STEP), tl.float32)
    for first in range(0, WIDTH, STEP):
        cols = first + tl.arange(0, STEP)
        tile = tl.load(weights + rows[:, None] * WIDTH + cols[None, :])
        sums += tile.to(tl.float32) * tl.load(x + cols).to(tl.float32)[None, :]
    tl.store(out + rows, tl.sum(sums, axis=1))


def triton_gemv_in_tall_tiles(device: torch.device, small: bool) -> Pair:
    height, width = (128, 1024) if small else (4096, 14336)
    weights, x = integers(device, -4, 5, height, width).half(), integers(device, -4, 5, width, seed=1).half()
    a, b = outputs(device, height)

    def call(out: Tensor, rows: int, step: int) -> Tensor:
        _gemv[(height // rows,)](weights, x, out, WIDTH=width, ROWS=rows, STEP=step, num_warps=8)
        return out

    return partial(call, a, 128, 128), partial(call, b, 4, 1024)


def softmax_with_room_to_spare(device: torch.device, small: bool) -> Pair:
    rows, width = 4 if small else 2**15, 1024
    x, outs = normal(device, rows, width).half(), outputs(device, rows, width)
    return twins("softmax", "CAPACITY", (12000, width), outs, (x,), (width,), grid=rows, block=128)


def returns_in_blocks_of_32(device: torch.device, small: bool) -> Pair:
    episodes, steps = (256, 8) if small else (2**20, 32)
    rewards = normal(device, steps, episodes)
    a, b = outputs(device, steps, episodes)
    return (
        launch("discounted_returns", a, rewards, a, episodes, steps, grid=episodes // 32, block=32),
        launch("discounted_returns", b, rewards, b, episodes, steps, grid=episodes // 256),
    )


def registers_of_an_unused_option(device: torch.device, small: bool) -> Pair:
    pixels = 256 if small else 2**18
    inputs, outs = (uniform(device, 128, pixels), uniform(device, 128, seed=1)), outputs(device, 128, pixels)
    return twins("calibrate", "PLAIN_ONLY", OFF_ON, outs, inputs, (pixels, False), grid=pixels // 256)


def attention_head_by_head(device: torch.device, small: bool) -> Pair:
    # Host: a Python loop launches a small product for each head. The twin is one batched product.
    heads, tokens = (3, 8) if small else (96, 512)
    q, k = (integers(device, -3, 4, heads, tokens, 64, seed=seed).float() for seed in (0, 1))
    a, b = outputs(device, heads, tokens, tokens)

    def slow() -> Tensor:
        for head in range(heads):
            torch.mm(q[head], k[head].T, out=a[head])
        return a

    return slow, partial(torch.bmm, q, k.mT, out=b)


def convergence_test_at_every_step(device: torch.device, small: bool) -> Pair:
    # Host: each step of a power iteration waits for its test of convergence. The twin takes its steps untested.
    side = 32 if small else 8192
    matrix, start = normal(device, side, side), normal(device, side, seed=1)
    product, vectors = torch.empty_like(start), outputs(device, 8, side)

    def iterate(history: Tensor, test: bool) -> Tensor:
        previous = start
        for vector in history:
            torch.mv(matrix, previous, out=product)
            torch.div(product, torch.linalg.vector_norm(product), out=vector)
            if test and torch.allclose(vector, previous):
                break
            previous = vector
        return history

    return partial(iterate, vectors[0], True), partial(iterate, vectors[1], False)


def position_table_from_the_cpu(device: torch.device, small: bool) -> Pair:
    # Host: every call builds the table of positions on the CPU, and copies it. The twin keeps it on the device.
    batch, tokens, width = (2, 8, 16) if small else (512, 128, 512)
    x = normal(device, batch, tokens, width)
    a, b = outputs(device, batch, tokens, width)

    def table() -> Tensor:
        angles = torch.arange(tokens)[:, None] * 1e-4 ** (torch.arange(0, width, 2) / width)
        return torch.stack((angles.sin(), angles.cos()), dim=-1).flatten(1).to(device)

    return lambda: torch.add(x, table(), out=a), partial(torch.add, x, table(), out=b)


_MAKERS = {
    "uncoalesced": (layer_norm_by_thread, sobel_down_columns, triton_rgb_by_channel),
    "bank conflicts": (blelloch_scan, k_means_distances, decimating_filter),
    "divergence": (mixed_pricing_models, rejection_sampling, adaptive_antialiasing),
    "local memory": (top_k_of_any_k, sha1_schedule, private_code_book),
    "atomics": (triton_bias_gradient, abs_max_by_warp, sparse_product_by_entry),
    "too few blocks": (n_body_in_large_blocks, covariance_without_split, triton_gemv_in_tall_tiles),
    "low occupancy": (softmax_with_room_to_spare, returns_in_blocks_of_32, registers_of_an_unused_option),
    "host": (attention_head_by_head, convergence_test_at_every_step, position_table_from_the_cpu),
}
CASES: list[Planted] = [
    Planted(make.__name__, kind, make) for kind, makers in _MAKERS.items() for make in makers
]
