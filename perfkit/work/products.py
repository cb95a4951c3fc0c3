"""The FLOPs of a call's matrix products, convolutions and attention, and the dtype in which they can run."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from perfkit.checking.tensors import dtype_name, unexpanded
from perfkit.work.calls import Call, dense_tensors
from perfkit.work.masks import HIDES, Left, left_by

# The positions of the two factors, where they are not the first two tensors.
_FACTORS = dict.fromkeys(["addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "_addmm_activation"], (1, 2))
_FACTORS |= dict.fromkeys(["_int_mm", "_scaled_mm", "_scaled_mm_v2"], (0, 1))


def is_attention(call: Call) -> bool:
    return call.name.startswith("_scaled_dot_product")


def factors(call: Call) -> list[Tensor]:
    """Return the two tensors that a product multiplies."""
    if is_attention(call):
        return [call.named["query"], call.named["key"]]
    if call.name in _FACTORS:
        return [call.args[position] for position in _FACTORS[call.name]]
    return dense_tensors(call.args)[:2]


def flops_of(call: Call) -> int:
    """Count FLOPs by torch's formulas, except where they miss a kernel, or ignore a mask or groups."""
    if any(getattr(x, "is_nested", False) for x in call.args):
        return 0
    if is_attention(call):
        q, k, v = (call.named[name] for name in ("query", "key", "value"))
        scores = math.prod(q.shape[:-1]) * k.shape[-2] * attended(call).elements
        # The backward pass has four products. Flash attention's fifth recomputes scores that could be kept.
        return round((4 if "backward" in call.name else 2) * scores * (q.shape[-1] + v.shape[-1]))
    if call.name in _FACTORS:
        a, b = factors(call)
        return 2 * a.numel() * b.shape[-1]
    if call.name.startswith(("_weight_int4pack_mm", "_weight_int8pack_mm")):
        return int(2 * call.args[0].numel() * call.result.shape[-1])
    if call.name in ("_native_multi_head_attention", "_transformer_encoder_layer_fwd"):
        x, weights = call.args[0], [arg for arg in dense_tensors(call.args[:17]) if arg.dim() == 2]
        weights = weights[: 2 if "native" in call.name else 4]  # a mask may follow them
        return int(2 * x[..., 0].numel() * sum(map(torch.numel, weights)) + 4 * x.numel() * x.shape[-2])
    if call.name == "convolution_backward":  # each gradient takes as many as the forward pass
        weight, image = call.named["weight"], call.args[1 if call.named["transposed"] else 0]
        pixels = len(image) * math.prod(image.shape[2:])
        return int(2 * pixels * weight.numel() * sum(call.named["output_mask"][:2]))
    formula = flop_registry.get(call.func.overloadpacket)
    # The formulas of mm and bmm take no `out_dtype`.
    args = call.args[:2] if call.name in ("mm", "bmm") else call.args
    return int(formula(*args, **call.kwargs, out_val=call.result)) if formula else 0


def attention_mask(call: Call) -> Tensor | None:
    mask: Tensor | None = call.named.get("attn_mask", call.named.get("attn_bias"))
    return mask


def attended(call: Call) -> Left:
    """Return what its masks leave of fused attention's scores. A causal square counts as half, as is usual."""
    queries, keys = (call.named[name].shape[-2] for name in ("query", "key"))
    mask, is_causal = attention_mask(call), call.named.get("is_causal")
    if mask is not None and (values := call.values(unexpanded(mask))) is not None:
        masks = [values if values.dtype == torch.bool else values > HIDES]
        if is_causal:
            masks.append(torch.ones(queries, keys, dtype=torch.bool, device=values.device).tril())
        return left_by(masks)
    if is_causal and (side := min(queries, keys)):
        return Left((queries - side / 2) * side / (queries * keys), 1.0, side / keys)
    return Left()


def narrowest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Return the dtype with the fewest bits, and of those the first. Bool is chosen only if it is alone."""
    return min(dtypes, key=lambda dtype: (dtype == torch.bool, dtype.itemsize))


def rate_name(call: Call, dtype: torch.dtype) -> str:
    """Return the name under which `Limits` has the rate for this call's products in `dtype`."""
    backends: Any = torch.backends
    if dtype == torch.float32 and "convolution" in call.name and backends.cudnn.conv.fp32_precision == "tf32":
        return "tf32"
    return dtype_name(dtype)
