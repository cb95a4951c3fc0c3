"""Triton kernels and their launchers. Each constant argument of a launcher plants a bug when it is changed."""

# Triton reads a kernel's annotations, so its pointers and numbers have none.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from corpus.check_cases import Function, by_hand
from corpus.llm.layers import EPS


@triton.jit
def _rms_norm(x_ptr, w_ptr, out_ptr, width, divisor, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, places = columns < width, tl.program_id(0) * width + columns
    x = tl.load(x_ptr + places, inside, other=0.0).to(tl.float32)
    w = tl.load(w_ptr + columns, inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + places, x * tl.rsqrt(tl.sum(x * x, 0) / divisor + eps) * w, inside)


@triton.jit
def _rms_norm_backward(dy_ptr, x_ptr, w_ptr, dx_ptr, dw_ptr, width, divisor, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside, places = columns < width, tl.program_id(0) * width + columns
    dy = tl.load(dy_ptr + places, inside, other=0.0).to(tl.float32)
    x = tl.load(x_ptr + places, inside, other=0.0).to(tl.float32)
    weighted = dy * tl.load(w_ptr + columns, inside, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 0) / divisor + eps)
    unit = x * scale
    tl.store(dx_ptr + places, (weighted - unit * tl.sum(weighted * unit, 0) / divisor) * scale, inside)
    tl.atomic_add(dw_ptr + columns, dy * unit, inside)


def rms_norm(divides_by_block: bool = False) -> Function:
    def launch(kernel, *tensors: Tensor) -> None:
        rows, width = tensors[0].shape
        block = triton.next_power_of_2(width)
        kernel[(rows,)](*tensors, width, block if divides_by_block else width, EPS, BLOCK=block)

    def forward(x: Tensor, weight: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        launch(_rms_norm, x.contiguous(), weight.contiguous(), out)
        return out

    def backward(dy: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        dx, dw = x.new_empty(x.shape), x.new_zeros(weight.shape, dtype=torch.float32)
        launch(_rms_norm_backward, dy.contiguous(), x.contiguous(), weight.contiguous(), dx, dw)
        return dx, dw.to(weight.dtype)

    return by_hand(forward, backward)


@triton.jit
def _attention(
    q_ptr, k_ptr, v_ptr, out_ptr, tokens, scale, MASKS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    head = tl.program_id(1) * tokens * SIZE + tl.arange(0, SIZE)[None, :]
    q = tl.load(q_ptr + head + rows[:, None] * SIZE, rows[:, None] < tokens, other=0.0)
    peak = tl.full([BLOCK], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    weighted = tl.zeros([BLOCK, SIZE], tl.float32)
    for start in range(0, tokens, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        k = tl.load(k_ptr + head + keys[:, None] * SIZE, keys[:, None] < tokens, other=0.0)
        v = tl.load(v_ptr + head + keys[:, None] * SIZE, keys[:, None] < tokens, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * (scale * 1.4426950408889634)
        if MASKS:
            scores = tl.where(keys[None, :] < tokens, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        p = tl.exp2(scores - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        total = total * shrink + tl.sum(p, 1)
        weighted = weighted * shrink[:, None] + tl.dot(p.to(v.dtype), v, input_precision="ieee")
        peak = new_peak
    tl.store(out_ptr + head + rows[:, None] * SIZE, weighted / total[:, None], rows[:, None] < tokens)


def attention(masks_padding: bool = True) -> Function:
    """The forward pass of full attention."""

    def run(q: Tensor, k: Tensor, v: Tensor, mask: None, causal: bool) -> Tensor:
        batch, heads, tokens, size = q.shape
        q, k, v, out = q.contiguous(), k.contiguous(), v.contiguous(), q.new_empty(q.shape)
        grid = (triton.cdiv(tokens, 32), batch * heads)
        _attention[grid](q, k, v, out, tokens, size**-0.5, MASKS=masks_padding, SIZE=size, BLOCK=32)
        return out

    return run


@triton.jit
def _swiglu(gate_ptr, up_ptr, out_ptr, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + places, places < count, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + places, places < count, other=0.0)
    tl.store(out_ptr + places, (gate * tl.sigmoid(gate)).to(up.dtype) * up, places < count)


@triton.jit
def _swiglu_backward(
    dy_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, count, PRODUCT_RULE: tl.constexpr, BLOCK: tl.constexpr
):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    dy = tl.load(dy_ptr + places, places < count, other=0.0).to(tl.float32)
    gate = tl.load(gate_ptr + places, places < count, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + places, places < count, other=0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    slope = sigmoid
    if PRODUCT_RULE:
        slope = sigmoid + gate * sigmoid * (1 - sigmoid)
    tl.store(dgate_ptr + places, dy * up * slope, places < count)
    tl.store(dup_ptr + places, dy * gate * sigmoid, places < count)


def swiglu(product_rule: bool = True) -> Function:
    def forward(gate: Tensor, up: Tensor) -> Tensor:
        out, count = gate.new_empty(gate.shape), gate.numel()
        _swiglu[(triton.cdiv(count, 1024),)](gate.contiguous(), up.contiguous(), out, count, BLOCK=1024)
        return out

    def backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        dgate, dup, count = gate.new_empty(gate.shape), up.new_empty(up.shape), gate.numel()
        tensors = dy.contiguous(), gate.contiguous(), up.contiguous(), dgate, dup
        _swiglu_backward[(triton.cdiv(count, 1024),)](*tensors, count, PRODUCT_RULE=product_rule, BLOCK=1024)
        return dgate, dup

    return by_hand(forward, backward)
