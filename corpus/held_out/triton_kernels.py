"""Triton kernels with their launchers, whose keyword arguments plant the bugs."""

# Pointers and run-time numbers go without annotations, because Triton would interpret them.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from corpus.held_out.common import with_backward
from corpus.held_out.layers import EPS
from corpus.held_out.quantized import GROUP


@triton.jit
def _layer_norm(X, W, B, Y, Stats, n, eps, MASKS: tl.constexpr, N: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, N)
    x = tl.load(X + row * n + i, i < n, 0.0).to(tl.float32)
    mean = tl.sum(x) / n
    centred = x - mean
    if MASKS:
        centred = tl.where(i < n, centred, 0.0)
    inverse = 1 / tl.sqrt(tl.sum(centred * centred) / n + eps)
    tl.store(Stats + 2 * row, mean)
    tl.store(Stats + 2 * row + 1, inverse)
    tl.store(Y + row * n + i, centred * inverse * tl.load(W + i, i < n) + tl.load(B + i, i < n), i < n)


@triton.jit
def _layer_norm_gradients(DY, X, W, Stats, DX, DW, n, N: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, N)
    dy, inverse = tl.load(DY + row * n + i, i < n, 0.0), tl.load(Stats + 2 * row + 1)
    unit = (tl.load(X + row * n + i, i < n, 0.0).to(tl.float32) - tl.load(Stats + 2 * row)) * inverse
    g = dy * tl.load(W + i, i < n, 0.0)
    tl.store(DX + row * n + i, (g - (unit * tl.sum(g * unit) + tl.sum(g)) / n) * inverse, i < n)
    tl.atomic_add(DW + i, dy * unit, i < n)


@with_backward
def layer_norm(x: Tensor, w: Tensor, b: Tensor, masks: bool = True) -> Any:
    x, w, b = x.contiguous(), w.contiguous(), b.contiguous()
    y, stats, size = torch.empty_like(x), x.new_empty(len(x), 2).float(), triton.next_power_of_2(len(w))
    _layer_norm[(len(x),)](x, w, b, y, stats, len(w), EPS, masks, size)

    def backward(dy: Tensor) -> tuple[Tensor, ...]:
        dx, dw = torch.empty_like(x), dy.new_zeros(len(w))
        _layer_norm_gradients[(len(x),)](dy.contiguous(), x, w, stats, dx, dw, len(w), size)
        return dx, dw, dy.sum(0)

    return y, backward


@triton.jit
def _token_losses(X, Target, Loss, Grad, n: tl.constexpr, RESCALES: tl.constexpr, N: tl.constexpr):
    row = tl.program_id(0)
    target, top, mass = tl.load(Target + row), -1e20, 0.0
    for first in range(0, n, N):
        i = first + tl.arange(0, N)
        x = tl.load(X + row * n + i, i < n, float("-inf")).to(tl.float32)
        higher = tl.maximum(top, tl.max(x))
        if RESCALES:
            mass *= tl.exp(top - higher)
        top, mass = higher, mass + tl.sum(tl.exp(x - higher))
    tl.store(Loss + row, top + tl.log(mass) - tl.load(X + row * n + target).to(tl.float32))
    for first in range(0, n, N):
        i = first + tl.arange(0, N)
        p = tl.exp(tl.load(X + row * n + i, i < n, 0.0).to(tl.float32) - top) / mass
        tl.store(Grad + row * n + i, tl.where(i == target, p - 1, p), i < n)


@with_backward
def token_losses(logits: Tensor, target: Tensor, rescales: bool = True) -> Any:
    loss, grad = logits.new_empty(len(logits)), logits.new_empty(logits.shape)
    _token_losses[(len(loss),)](
        logits.contiguous(), target.contiguous(), loss, grad, grad.shape[1], rescales, 512
    )
    return loss, lambda g: [grad * g[:, None]]


@triton.jit
def _int4(X, Packed, Zeros, Scales, Y, m, n, k: tl.constexpr, ADVANCES: tl.constexpr, K: tl.constexpr):
    rows, columns = tl.arange(0, 16)[:, None], tl.program_id(0) * 32 + tl.arange(0, 32)[None, :]
    acc, group = tl.zeros((16, 32), tl.float32), columns
    for first in range(0, k, K):
        i = first + tl.arange(0, K)
        byte = tl.load(Packed + i[:, None] // 2 * n + columns, columns < n, 0).to(tl.int32)
        levels = ((byte >> (i[:, None] % 2 * 4)) & 15) - tl.load(Zeros + group, columns < n, 0)
        x = tl.load(X + rows * k + i[None, :], rows < m, 0.0)
        w = levels.to(x.dtype) * tl.load(Scales + group, columns < n, 0.0)
        acc = tl.dot(x, w, acc, input_precision="ieee")
        if ADVANCES:
            group += n
    tl.store(Y + rows * n + columns, acc, (rows < m) & (columns < n))


def int4(x: Tensor, packed: Tensor, zeros: Tensor, scales: Tensor, advances: bool = True) -> Tensor:
    """Multiply up to 16 tokens by a weight that is dequantized to the working dtype."""
    y, factors = x.new_empty(len(x), packed.shape[1]), [t.contiguous() for t in (x, packed, zeros, scales)]
    _int4[(triton.cdiv(y.shape[1], 32),)](*factors, y, *y.shape, x.shape[1], advances, GROUP)
    return y


@triton.jit
def _decode(Q, K, V, Parts, Lses, n, scale, D: tl.constexpr, N: tl.constexpr):
    head, split, d = tl.program_id(0), tl.program_id(1), tl.arange(0, D)
    i, slot = split * N + tl.arange(0, N), head * tl.num_programs(1) + split
    at, inside = (head * n + i[:, None]) * D + d[None, :], i[:, None] < n
    q = tl.load(Q + head * D + d).to(tl.float32) * scale
    scores = tl.where(i < n, tl.sum(q[None, :] * tl.load(K + at, inside, 0.0), 1), float("-inf"))
    p = tl.exp(scores - tl.max(scores))
    tl.store(Parts + slot * D + d, tl.sum(p[:, None] * tl.load(V + at, inside, 0.0), 0) / tl.sum(p))
    tl.store(Lses + slot, tl.max(scores) + tl.log(tl.sum(p)))


def decode(q: Tensor, k: Tensor, v: Tensor, rounds_up: bool = True) -> Tensor:
    heads, n, size = k.shape
    splits = triton.cdiv(n, 128) if rounds_up else n // 128
    parts, lses = q.new_empty(heads, splits, size).float(), q.new_empty(heads, splits, 1).float()
    _decode[heads, splits](
        q.contiguous(), k.contiguous(), v.contiguous(), parts, lses, n, size**-0.5, size, 128
    )
    return (parts * lses.softmax(1)).sum(1, True).to(q.dtype)


@triton.jit
def _rope(X, Cos, Sin, Y, tokens, RELOADS: tl.constexpr, T: tl.constexpr, HALF: tl.constexpr):
    t, i = tl.arange(0, T)[:, None], tl.arange(0, HALF)[None, :]
    at, inside = (tl.program_id(0) * tokens + t) * 2 * HALF + i, (t < tokens) & (i < HALF)
    cos, sin = tl.load(Cos + t * HALF + i, inside), tl.load(Sin + t * HALF + i, inside)
    a, b = tl.load(X + at, inside).to(tl.float32), tl.load(X + at + HALF, inside).to(tl.float32)
    first = a * cos - b * sin
    if RELOADS:  # as an in-place kernel does if it reads the first half after it has stored it
        a = first
    tl.store(Y + at, first, inside)
    tl.store(Y + at + HALF, b * cos + a * sin, inside)


@with_backward
def rope(x: Tensor, cos: Tensor, sin: Tensor, reloads: bool = False) -> Any:
    def turn(t: Tensor, sine: Tensor) -> Tensor:
        y, tables = x.new_empty(x.shape), (cos.contiguous(), sine.contiguous())
        _rope[(len(x),)](t.contiguous(), *tables, y, len(cos), reloads, triton.next_power_of_2(len(cos)), 32)
        return y

    return turn(x, sin), lambda dy: [turn(dy, -sin)]


@triton.jit
def _softmax(X, Y, n, SHIFTS: tl.constexpr, N: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, N)
    x = tl.load(X + row * n + i, i < n, float("-inf")).to(tl.float32)
    if SHIFTS:
        x -= tl.max(x)
    tl.store(Y + row * n + i, tl.exp(x) / tl.sum(tl.exp(x)), i < n)


def softmax(x: Tensor, shifts: bool = True) -> Tensor:
    y = x.new_empty(x.shape)
    _softmax[(len(x),)](x.contiguous(), y, x.shape[1], shifts, triton.next_power_of_2(x.shape[1]))
    return y
