"""Models as transformers and timm give them, with seeded random weights and no download."""

from collections.abc import Callable
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn

from perfkit.checking.settings import seeded
from perfkit.device import default_device

NAMES = ("llama", "gpt2", "bert", "vit", "resnet")


def build(
    name: str,
    dtype: torch.dtype = torch.float32,
    device: str | torch.device = "cpu",
    large: bool = False,
) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Return a model in eval mode and its positional arguments, the same on every call.

    A small model has two layers, or one block a stage. The large ones are TinyLlama (1.1 billion
    parameters), GPT-2 large (0.77), BERT large (0.34), ViT-g/14 (1.0) and ResNet-152 (0.06).
    """
    if name not in NAMES:
        raise ValueError(f"There is no model named {name!r}. Choose one of {', '.join(NAMES)}.")
    device = default_device(device)
    with seeded(device, 0), device:
        model, x = _BUILDERS[name](large, dtype)
    return model.eval(), (x.to(dtype) if x.is_floating_point() else x,)


def _llama(large: bool, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    config = transformers.LlamaConfig(
        vocab_size=32000 if large else 128,
        hidden_size=2048 if large else 64,
        intermediate_size=5632 if large else 176,
        num_hidden_layers=22 if large else 2,
        num_attention_heads=32 if large else 4,
        num_key_value_heads=4 if large else 2,
        rms_norm_eps=1e-5,
        pad_token_id=0,
    )
    return _language_model(transformers.AutoModelForCausalLM, config, large, dtype)


def _gpt2(large: bool, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    config = transformers.GPT2Config(
        vocab_size=50257 if large else 128,
        n_positions=1024 if large else 64,
        n_embd=1280 if large else 64,
        n_layer=36 if large else 2,
        n_head=20 if large else 4,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    return _language_model(transformers.AutoModelForCausalLM, config, large, dtype)


def _bert(large: bool, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    config = transformers.BertConfig(
        vocab_size=30522 if large else 128,
        max_position_embeddings=512 if large else 64,
        hidden_size=1024 if large else 64,
        intermediate_size=4096 if large else 256,
        num_hidden_layers=24 if large else 2,
        num_attention_heads=16 if large else 4,
    )
    return _language_model(transformers.AutoModelForMaskedLM, config, large, dtype)


def _language_model(
    auto_class: Any, config: Any, large: bool, dtype: torch.dtype
) -> tuple[nn.Module, Tensor]:
    # Unlike model.to(dtype), this leaves the rotary frequencies in float32, as a checkpoint does.
    model = auto_class.from_config(config, dtype=dtype)
    # The first three tokens are padding, the start and the end.
    return model, torch.randint(3, config.vocab_size, (2, 512 if large else 16))


def _vit(large: bool, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    if large:
        model = timm.create_model("vit_giant_patch14_224")
        return model.to(dtype), torch.randn(4, 3, 224, 224)
    model = timm.create_model(
        "vit_tiny_patch16_224", img_size=48, embed_dim=64, depth=2, num_heads=4, num_classes=10
    )
    return model.to(dtype), torch.randn(2, 3, 48, 48)


def _resnet(large: bool, dtype: torch.dtype) -> tuple[nn.Module, Tensor]:
    # By default each block's last norm starts at zero, which would hide any fault in the block.
    if large:
        model = timm.create_model("resnet152", zero_init_last=False)
        x = torch.randn(8, 3, 224, 224)
    else:
        model = timm.create_model(
            "resnet18",
            layers=(1, 1, 1, 1),
            channels=(8, 16, 32, 64),
            num_classes=10,
            zero_init_last=False,
        )
        x = torch.randn(2, 3, 64, 64)
    # With the initial statistics (mean 0, variance 1), activations would grow with every block.
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(x)
    for norm in norms:
        norm.momentum = 0.1
    return model.to(dtype), x


_BUILDERS: dict[str, Callable[[bool, torch.dtype], tuple[nn.Module, Tensor]]] = {
    "llama": _llama,
    "gpt2": _gpt2,
    "bert": _bert,
    "vit": _vit,
    "resnet": _resnet,
}
