"""Variants of softmax attention, for training and for decoding. Tensors are [heads, tokens, head size]."""

from dataclasses import dataclass, replace
from functools import partial
from math import e, log2
from typing import Any

import torch
from torch import Tensor

from corpus.check_cases import Maker, wide
from corpus.held_out.common import Problem, blocks, single, stored, with_backward
from corpus.llm.attention import mma

LOG2E = log2(e)


@dataclass(frozen=True)
class Variant:
    """Causal attention whose last query lines up with the last key."""

    window: int = 1 << 20
    prefix: int = 0  # keys that every query sees
    alibi: bool = False
    cap: float = 0
    learned: str = ""  # a fourth input is a "bias" for each score, or a "sink" logit for each head

    def offsets(self, q: Tensor, k: Tensor, top_left: bool = False, first_slope: int = 1) -> Tensor:
        """Return what is added to the scores: -inf at hidden keys, and ALiBi's penalty."""
        heads, rows, columns = (torch.arange(n, device=q.device) for n in (*q.shape[:2], k.shape[1]))
        age = rows[:, None] + (0 if top_left else len(columns) - len(rows)) - columns
        slopes = torch.exp2((heads + first_slope).to(q.dtype) * -8 / len(q)) * self.alibi
        seen = (age >= 0) & (age < self.window) | (columns < self.prefix)
        return torch.where(seen, -slopes[:, None, None] * age, -torch.inf)

    def plain(self, q: Tensor, k: Tensor, v: Tensor, *extra: Tensor) -> Tensor:
        k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
        scores = q @ k.mT / q.shape[-1] ** 0.5
        if self.cap:
            scores = self.cap * torch.tanh(scores / self.cap)
        scores = scores + self.offsets(q, k)
        if self.learned == "bias":
            scores = scores + extra[0]
        if self.learned == "sink":
            scores = torch.cat([scores, extra[0][:, None, None].expand(-1, q.shape[1], 1)], -1)
        return scores.softmax(-1)[..., : k.shape[1]] @ v

    def tiled(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *extra: Tensor,
        widens: int = 0,
        caps_backward: bool = True,
        **placing: Any,
    ) -> Any:
        """Run an online softmax in base 2. The backward rebuilds the probabilities from the log-sum-exp."""
        dtype, group, scale = q.dtype, len(q) // len(k), q.shape[-1] ** -0.5
        k, v = k.repeat_interleave(group, 0), v.repeat_interleave(group, 0)
        offsets = replace(self, window=self.window + widens).offsets(wide(q), k, **placing)
        if self.learned == "bias":
            offsets = offsets + extra[0]

        def logits(keys: slice) -> tuple[Tensor, Tensor | float]:
            """Return the scores in base 2, and the slope of the cap."""
            scores = mma(q, k[:, keys].mT, dtype) * scale
            if not self.cap:
                return (scores + offsets[..., keys]) * LOG2E, 1
            tanh = torch.tanh(scores / self.cap)
            return (self.cap * tanh + offsets[..., keys]) * LOG2E, 1 - tanh * tanh if caps_backward else 1

        acc = wide(q) * 0
        top, mass = acc[..., :1] - 1e20, acc[..., :1]
        if self.learned == "sink":
            top, mass = mass + (sink := wide(extra[0])[:, None, None] * LOG2E), mass + 1
        for keys in blocks(k.shape[1], 48):
            s, before = logits(keys)[0], top
            top = before.maximum(s.amax(-1, True))
            p, fade = torch.exp2(s - top), torch.exp2(before - top)
            acc, mass = fade * acc + mma(p, v[:, keys], dtype), fade * mass + p.sum(-1, True)
        out, lse = (acc * mass.reciprocal()).to(dtype), top + mass.log2()

        def backward(do: Tensor) -> list[Tensor]:
            s, slope = logits(slice(None))
            p, row_term = torch.exp2(s - lse), (do * out).sum(-1, True)
            dlogits = p * (mma(do, v.mT, dtype) - row_term)
            ds = dlogits * slope * scale
            dk, dv = (mma(a.mT, b, dtype).unflatten(0, (-1, group)).sum(1) for a, b in [(ds, q), (p, do)])
            if self.learned == "sink":
                dlogits = -(torch.exp2(sink - lse) * row_term).sum((1, 2))
            return [mma(ds, k, dtype), dk, dv, dlogits][: 3 + len(extra)]

        return out, backward


def projections(
    make: Maker,
    learned: str,
    heads: int = 4,
    kv_heads: int = 2,
    queries: int = 72,
    keys: int = 72,
    size: int = 32,
    scale: float = 1,
    shift: float = 0,
) -> tuple[Tensor, ...]:
    q = make.randn(heads, queries, size, scale=scale)
    k, v = (make.randn(kv_heads, keys, size, scale=s, shift=shift) for s in (scale, 1))
    shape = (heads, queries, keys) if learned == "bias" else (heads,)
    return (q, k, v, make.randn(*shape)) if learned else (q, k, v)


def training(**options: Any) -> Problem:
    variant = Variant(**options)
    return Problem(with_backward(variant.tiled), variant.plain, partial(projections, learned=variant.learned))


def plain_paged(q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> Tensor:
    """`q` is [sequences, KV heads, group, size], and the caches are [pages, slots, KV heads, size]."""
    k, v = k[table].flatten(1, 2), v[table].flatten(1, 2)
    scores = torch.einsum("bhgd,bthd->bhgt", q, k) / q.shape[-1] ** 0.5
    unused = torch.arange(k.shape[1], device=q.device) >= lengths[:, None, None, None]
    return torch.einsum("bhgt,bthd->bhgd", scores.masked_fill(unused, -torch.inf).softmax(-1), v)


def paged(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, whole_pages: bool = False
) -> Tensor:
    """Split each sequence into partitions of 128 keys, whose results are stored in the working dtype."""
    out, page = torch.empty_like(q), k.shape[1]
    for row, length in enumerate(lengths.tolist()):
        keys, values = (cache[table[row]].flatten(0, 1).transpose(0, 1) for cache in (k, v))
        parts, lses = [], []
        for part in blocks(length + (-length % page if whole_pages else 0), 128):
            scores = mma(q[row], keys[:, part].mT, q.dtype) * q.shape[-1] ** -0.5
            lses.append(scores.logsumexp(-1, True))
            parts.append(stored(mma(scores.softmax(-1), values[:, part], q.dtype), q.dtype))
        out[row] = (torch.stack(lses).softmax(0) * torch.stack(parts)).sum(0)
    return out


def pages(make: Maker, lengths: tuple[int, ...] = (1, 64, 77, 150)) -> tuple[Tensor, ...]:
    count = len(lengths) * -(-max(lengths) // 16)
    q = make.randn(len(lengths), 2, 4, 32, grad=False)
    k, v = (make.randn(count, 16, 2, 32, grad=False) for _ in "kv")
    table = torch.randperm(count).view(len(lengths), -1)
    return q, k, v, table.to(make.device), torch.tensor(lengths, device=make.device)


def plain_latent(q: Tensor, cache: Tensor, up_k: Tensor, up_v: Tensor) -> Tensor:
    return (q @ (cache @ up_k).mT / q.shape[-1] ** 0.5).softmax(-1) @ (cache @ up_v)


def absorbed_latent(q: Tensor, cache: Tensor, up_k: Tensor, up_v: Tensor) -> Tensor:
    """Decode with latent attention, moving the up-projections from the cache to the query and the output."""
    scores = mma(mma(q, up_k.mT, q.dtype), cache.T, q.dtype) * q.shape[-1] ** -0.5
    p = torch.exp(scores - scores.amax(-1, True))
    return mma(mma(p, cache, q.dtype) / p.sum(-1, True), up_v, q.dtype).to(q.dtype)


def latents(make: Maker) -> tuple[Tensor, ...]:
    up = [make.randn(4, 96, 32, scale=0.1, grad=False) for _ in "kv"]
    return make.randn(4, 2, 32, grad=False), make.randn(200, 96, grad=False), *up


def plain_merge(parts: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return (lses.softmax(0)[..., None] * parts).sum(0).to(parts.dtype), lses.logsumexp(0)


def ring_merge(parts: Tensor, lses: Tensor, base_2: bool = False) -> tuple[Tensor, Tensor]:
    """Fold in each device's attention result as it arrives."""
    out, lse = wide(parts[0]), lses[0]
    for part, new in zip(parts[1:], lses[1:], strict=True):
        share = torch.sigmoid((new - lse) / (LOG2E if base_2 else 1))
        out, lse = out + share[..., None] * (part - out), torch.logaddexp(lse, new)
    return out.to(parts.dtype), lse


def ring_parts(make: Maker) -> tuple[Tensor, Tensor]:
    return make.randn(4, 3, 40, 32, scale=0.2, grad=False), single(make, 6 + 0.5 * torch.randn(4, 3, 40))


WINDOW, ALIBI = training(window=40), training(alibi=True).on(heads=8, queries=56, keys=56)
PREFILL, CAPPED = training().on(queries=20, keys=150), training(cap=30).on(scale=2)
PAGED, RING = Problem(paged, plain_paged, pages), Problem(ring_merge, plain_merge, ring_parts)

CORRECT = [
    WINDOW.case("sliding-window attention"),
    WINDOW.on(shift=2, size=64, heads=2).case("sliding-window attention, keys and values off centre"),
    PREFILL.case("chunked prefill"),
    ALIBI.case("ALiBi attention"),
    CAPPED.case("soft-capped attention"),
    CAPPED.on(scale=6).case("soft-capped attention, saturated"),
    training(window=16, learned="sink").case("attention with sinks"),
    training(learned="bias").on(heads=2).case("attention with a learned bias"),
    training(prefix=25).on(kv_heads=1, size=80).case("multi-query attention with a prefix"),
    PAGED.case("paged decoding"),
    PAGED.on(lengths=(1100,)).case("paged decoding, one long sequence"),
    Problem(absorbed_latent, plain_latent, latents).case("latent decoding with absorbed weights"),
    RING.case("ring attention merge"),
]

BUGS = [
    WINDOW.case("window one key too wide", widens=1),
    PREFILL.case("prefill mask aligned to the top left", top_left=True),
    ALIBI.case("ALiBi slopes start at one", first_slope=0),
    CAPPED.case("soft cap missing from the backward", caps_backward=False),
    PAGED.on(lengths=(128, 160, 255, 96)).case("last page read to its end", whole_pages=True),
    RING.case("natural log-sum-exps merged in base 2", base_2=True),
]
