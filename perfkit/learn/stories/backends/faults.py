"""Two faults of a real inference engine, planted in two pooling layers, and their fixes."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MaxPool(nn.Module):
    """Stands for a kernel that reads only NCHW, in a channels-last model."""

    def converted(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(self.converted(x), 3, 2, 1).contiguous(memory_format=torch.channels_last)


class CachingMaxPool(MaxPool):
    address = 0

    def converted(self, x: Tensor) -> Tensor:
        if x.data_ptr() != self.address:  # PLANTED: the same address need not hold the same values
            self.address, self.kept = x.data_ptr(), x.contiguous()
        return self.kept


class AvgPool(nn.Module):
    """Stands for another kernel that reads only NCHW."""

    def converted(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def forward(self, x: Tensor) -> Tensor:
        return self.converted(x).mean((2, 3), keepdim=True)


class ShortcutAvgPool(AvgPool):
    def converted(self, x: Tensor) -> Tensor:
        # PLANTED: a 1×1 map is the same in both layouts, but it is the output that is 1×1, not x
        return x.as_strided((x.numel(),), (1,)).view(x.shape)


def engine(resnet: nn.Module, *, cache: bool, shortcut: bool) -> nn.Module:
    """Return a float16, channels-last copy whose ResNet pooling layers are the ones above, with the chosen faults."""
    model = copy.deepcopy(resnet).half().to(memory_format=torch.channels_last)
    maxpool, avgpool = getattr(model, "maxpool", None), getattr(model, "avgpool", None)
    if isinstance(maxpool, nn.MaxPool2d) and maxpool.extra_repr() == nn.MaxPool2d(3, 2, 1).extra_repr():
        model.maxpool = CachingMaxPool() if cache else MaxPool()
    if isinstance(avgpool, nn.AdaptiveAvgPool2d) and avgpool.output_size in (1, (1, 1)):
        model.avgpool = ShortcutAvgPool() if shortcut else AvgPool()
    return model


def has_both_faults(model: nn.Module) -> bool:
    return len(_faulty_layers(model)) == 2


def planted(model: nn.Module) -> str:
    """Return a sentence that says where `engine` planted faults in this copy."""
    if names := _faulty_layers(model):
        return f"Planted in this model: a fault in {' and one in '.join(names)}."
    return "No fault is planted, since this model lacks a ResNet's pooling layers. It is only a float16 copy."


def _faulty_layers(model: nn.Module) -> list[str]:
    return [
        name for name, layer in model.named_children() if isinstance(layer, CachingMaxPool | ShortcutAvgPool)
    ]
