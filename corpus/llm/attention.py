"""Fused attention, to be checked against plain attention. Tensors are [batch, heads, tokens, head size]."""

import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from corpus.check_cases import F32, HALVES, Case, Function, Maker, Unsupported, case, wide

BLOCK = 32  # keys in a tile


def for_each_query_head(kv: Tensor, q: Tensor) -> Tensor:
    return kv.repeat_interleave(q.shape[1] // kv.shape[1], 1)


def visible(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """Return which keys each query attends to."""
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    seen = seen.tril() if causal else seen
    return seen if mask is None else seen & mask


def attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    scores = q @ for_each_query_head(k, q).mT * q.shape[-1] ** -0.5
    return scores.masked_fill(~visible(q, k, mask, causal), -torch.inf).softmax(-1) @ for_each_query_head(
        v, q
    )


def mma(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiply as tensor cores do: the factors are rounded to `dtype`, and the sums are in float32."""
    return wide(a.to(dtype)) @ wide(b.to(dtype))


@dataclass(frozen=True)
class Flash:
    """FlashAttention-2 in torch. With its defaults it is right, and each field plants a bug."""

    scale_factor: float = 1
    dq_factor: float = 1
    drops_last_key: bool = False
    sees_next_key: bool = False
    interleaves_heads: bool = False
    rescales: bool = True
    rounds_lse: bool = False

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        seen = visible(q, k, mask, causal)
        if self.drops_last_key:
            seen[..., -1] = False
        if self.sees_next_key:
            seen = seen | F.pad(seen[..., :-1], (1, 0))
        # Autograd then adds up a group's dk and dv after each head's were rounded, as the real backward does.
        if self.interleaves_heads:
            k, v = (t.repeat(1, q.shape[1] // t.shape[1], 1, 1) for t in (k, v))
        return _Tiled.apply(q, for_each_query_head(k, q), for_each_query_head(v, q), seen, self)

    def scale(self, q: Tensor) -> float:
        return self.scale_factor * q.shape[-1] ** -0.5


def _tiles(k: Tensor) -> list[slice]:
    return [slice(start, start + BLOCK) for start in range(0, k.shape[2], BLOCK)]


def _scores(q: Tensor, k: Tensor, seen: Tensor, tile: slice, scale: float) -> Tensor:
    return (mma(q, k[:, :, tile].mT, q.dtype) * scale).masked_fill(~seen[..., tile], -torch.inf)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, seen: Tensor, flash: Flash) -> Tensor:
        weighted = torch.zeros_like(wide(q))
        total = torch.zeros_like(weighted[..., :1])
        peak = torch.full_like(total, -1e30)  # finite, for a row whose first tiles are all masked
        for tile in _tiles(k):
            scores = _scores(q, k, seen, tile, flash.scale(q))
            new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
            p, shrink = (scores - new_peak).exp(), (peak - new_peak).exp()
            total = total * shrink + p.sum(-1, keepdim=True)
            weighted = weighted * (shrink if flash.rescales else 1) + mma(p, v[:, :, tile], q.dtype)
            peak = new_peak
        out, lse = (weighted / total).to(q.dtype), peak + total.log()
        ctx.save_for_backward(q, k, v, seen, out, lse.bfloat16() if flash.rounds_lse else lse)
        ctx.flash = flash
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        (do,), (q, k, v, seen, out, lse) = upstream, ctx.saved_tensors
        scale, dtype = ctx.flash.scale(q), q.dtype
        delta = (wide(do) * wide(out)).sum(-1, keepdim=True)
        dq, dk, dv = torch.zeros_like(wide(q)), torch.empty_like(k), torch.empty_like(v)
        for tile in _tiles(k):
            p = (_scores(q, k, seen, tile, scale) - lse).exp()
            ds = p * (mma(do, v[:, :, tile].mT, dtype) - delta)
            dv[:, :, tile] = mma(p.mT, do, dtype)
            dk[:, :, tile] = mma(ds.mT, q, dtype) * scale
            dq += mma(ds, k[:, :, tile], dtype)
        return (dq * scale * ctx.flash.dq_factor).to(dtype), dk, dv, None, None


def split_kv(q: Tensor, k: Tensor, v: Tensor, mask: None, causal: bool, weighs: bool = True) -> Tensor:
    """Flash-decoding: attend to four parts of the cache apart, then merge them by their log-sum-exps."""
    parts, lses = [], []
    for keys, values in zip(*(for_each_query_head(t, q).chunk(4, 2) for t in (k, v)), strict=True):
        scores = mma(q, keys.mT, q.dtype) * q.shape[-1] ** -0.5
        p = (scores - scores.amax(-1, keepdim=True)).exp()
        parts.append(mma(p, values, q.dtype) / p.sum(-1, keepdim=True))
        lses.append(scores.logsumexp(-1, keepdim=True))
    weights = torch.stack(lses).softmax(0) if weighs else 1 / len(parts)
    return (torch.stack(parts) * weights).sum(0).to(q.dtype)


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    if backend == SDPBackend.EFFICIENT_ATTENTION:  # it has no grouped heads of its own
        k, v = for_each_query_head(k, q), for_each_query_head(v, q)
    grouped, cuda = q.shape[1] != k.shape[1], torch.backends.cuda
    usable = {
        SDPBackend.FLASH_ATTENTION: cuda.can_use_flash_attention,
        SDPBackend.EFFICIENT_ATTENTION: cuda.can_use_efficient_attention,
        SDPBackend.CUDNN_ATTENTION: cuda.can_use_cudnn_attention,
    }.get(backend)
    with sdpa_kernel(backend), warnings.catch_warnings(action="ignore"):  # it warns before it refuses strides
        if q.is_cuda and usable and not usable(cuda.SDPAParams(q, k, v, mask, 0.0, causal, grouped)):
            raise Unsupported("torch does not offer this backend for these inputs on this GPU")
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped)


def flex() -> Function:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch.compiler.reset()  # or the cases together would reach the limit on recompilations
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=False)

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        if q.shape[2] == 1:
            q = q.contiguous()  # torch 2.11's decoding kernel gives a wrong result for a strided q
        blocks = None
        if causal or mask is not None:
            seen = visible(q, k, mask, causal).reshape(q.shape[2], k.shape[2]).contiguous()
            blocks = create_block_mask(
                lambda b, h, i, j: seen[i, j], None, None, q.shape[2], k.shape[2], q.device
            )
        out: Any = compiled(q, k, v, block_mask=blocks, enable_gqa=q.shape[1] != k.shape[1])
        return out

    return run


def qkv(
    make: Maker,
    heads: tuple[int, int] = (2, 2),
    tokens: tuple[int, int] = (128, 128),
    sharpness: float = 1,
    causal: bool = False,
    grad: bool = True,
) -> tuple[Any, ...]:
    """`heads` and `tokens` hold the number for the queries, then for the keys and values."""
    q = make.randn(1, heads[0], tokens[0], 64, scale=sharpness, grad=grad)
    k = make.randn(1, heads[1], tokens[1], 64, scale=sharpness, grad=grad)
    return q, k, make.randn(*k.shape, grad=grad), None, causal


def packed_documents(make: Maker) -> tuple[Any, ...]:
    """Documents in one sequence, each causal within itself. One of them is a single token."""
    q, k, v, _, _ = qkv(make)
    document = torch.bucketize(torch.arange(q.shape[2]), torch.tensor([40, 41, 100]))
    return q, k, v, (document[:, None] == document).tril()[None, None].to(make.device), False


INPUTS: dict[str, Function] = {
    "full": qkv,
    "causal": partial(qkv, causal=True),
    "grouped-query": partial(qkv, heads=(4, 2), tokens=(80, 80), causal=True),
    "masked": packed_documents,
    "sharp": partial(qkv, sharpness=3, causal=True),
    "decoding": partial(qkv, heads=(4, 1), tokens=(1, 320)),
}
# torch cannot compile flex_attention for grouped heads with 65 to 127 queries (pytorch/pytorch 185349).
FLEX_INPUTS = INPUTS | {"grouped-query": partial(INPUTS["grouped-query"], tokens=(160, 160))}
CACHE = partial(qkv, heads=(8, 2), tokens=(1, 512), grad=False)
DTYPES = (F32, *HALVES)


def on_every_input(name: str, fn: Function, dtypes: tuple[torch.dtype, ...], **options: Any) -> list[Case]:
    return [case(f"{name}, {kind}", fn, attention, INPUTS[kind], dtypes, **options) for kind in INPUTS]


CORRECT = [
    *on_every_input("flash attention", Flash(), DTYPES),
    case("split-KV decoding", split_kv, attention, CACHE, DTYPES),
    *on_every_input("SDPA math", partial(sdpa, SDPBackend.MATH), HALVES),
    *on_every_input("SDPA flash", partial(sdpa, SDPBackend.FLASH_ATTENTION), HALVES),
    *on_every_input("SDPA efficient", partial(sdpa, SDPBackend.EFFICIENT_ATTENTION), HALVES, needs="gpu"),
    *on_every_input("SDPA cuDNN", partial(sdpa, SDPBackend.CUDNN_ATTENTION), HALVES, needs="gpu"),
    *(
        Case(f"flex_attention, {kind}", flex, attention, make, HALVES, needs="gpu")
        for kind, make in FLEX_INPUTS.items()
    ),
]

bug = partial(case, reference=attention, inputs=qkv, dtypes=DTYPES)

BUGS = [
    bug("attention scale 2% off", Flash(scale_factor=1.02)),
    bug("causal attention scale 2% off", Flash(scale_factor=1.02), inputs=INPUTS["causal"]),
    bug("attention dq 5% off", Flash(dq_factor=1.05)),
    bug("causal attention dq 5% off", Flash(dq_factor=1.05), inputs=INPUTS["causal"]),
    bug("attention drops a key", Flash(drops_last_key=True)),
    bug("decoding drops a key", Flash(drops_last_key=True), inputs=INPUTS["decoding"]),
    bug("causal mask off by one", Flash(sees_next_key=True), inputs=INPUTS["causal"]),
    bug("query heads in the wrong groups", Flash(interleaves_heads=True), inputs=INPUTS["grouped-query"]),
    bug("attention output not rescaled", Flash(rescales=False)),
    bug("log-sum-exp saved in bfloat16", Flash(rounds_lse=True), dtypes=(F32, torch.float16)),
    bug("splits merged with equal weights", partial(split_kv, weighs=False), inputs=CACHE),
]
