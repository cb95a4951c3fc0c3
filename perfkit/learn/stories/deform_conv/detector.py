"""A detector with deformable layers, which trains under autocast."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from perfkit.checking.settings import seeded
from perfkit.device import default_device
from perfkit.learn.stories.deform_conv.eager import Call, errors
from perfkit.ops.deform_conv.peer import torchvision_deform_conv2d
from perfkit.timing.result import Method, Timing

_Batch = tuple[list[Tensor], list[dict[str, Tensor]]]  # images, and each one's boxes and labels
_CLASSES, _BOXES = 91, 8
_LOSSES = 29  # how many are kept, since the timers take more steps of a faster model


class Run(BaseModel, frozen=True, ser_json_inf_nan="strings"):
    losses: list[float]
    wall_ms: float  # the median time of a whole step
    device_ms: float  # the GPU's busy time in a step
    method: Method = "cupti"  # of that time
    peak_bytes: int | None = None  # what a step holds, above the weights and the optimizer's state
    layer_error: float | None = None  # the largest in any deformable layer's output or gradients


class Deformable(nn.Module):
    """Replaces a 3×3 convolution. A second, plain convolution predicts its offsets and its mask."""

    def __init__(self, plain: nn.Conv2d, convolve: Callable[..., Tensor]) -> None:
        super().__init__()
        self.convolve = convolve
        self.weight, self.stride = plain.weight, plain.stride
        self.points = nn.Conv2d(plain.in_channels, 27, 3, stride=plain.stride[0], padding=1)
        # The input follows a norm and a ReLU, so its mean square is a half. This makes offsets of about a pixel.
        nn.init.kaiming_normal_(self.points.weight, nonlinearity="relu")

    def arguments(self, x: Tensor) -> tuple[Any, ...]:
        offset, mask = self.points(x).split([18, 9], dim=1)
        return x, offset, self.weight, None, self.stride, (1, 1), (1, 1), mask.sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(*self.arguments(x))


class Trainer:
    """A detector whose deformable layers call `convolve`, with its optimizer and one random batch of `shape`.

    Every Trainer of one shape has the same batch, and starts from the same weights. Its layers are checked first.
    """

    def __init__(self, shape: Sequence[int], convolve: Callable[..., Tensor]) -> None:
        device = default_device()
        with seeded(device, 0):
            self._model, self._batch = detector(shape, convolve).to(device), random_batch(shape, device)
            is_reference = convolve is torchvision_deform_conv2d
            self._error = None if is_reference else layer_error(copy.deepcopy(self._model), self._batch)
        self._autocast = _autocast(self._batch)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4)
        self._scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=device.type == "cuda")
        self._losses: list[Tensor] = []

    def step(self) -> None:
        """Take one training step, and keep its loss without waiting for it."""
        with self._autocast():
            parts = self._model(*self._batch)
            loss = parts["classification"] + parts["bbox_regression"]
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self._losses.append(loss.detach())

    def run(self, wall_us: float, timing: Timing) -> Run:
        """Return the first losses and the result of the check, together with these measurements of a step."""
        return Run(
            losses=torch.stack(self._losses[:_LOSSES]).tolist(),
            wall_ms=wall_us / 1000,
            device_ms=timing.device_us / 1000,
            method=timing.method,
            peak_bytes=timing.peak_bytes,
            layer_error=self._error,
        )


def detector(shape: Sequence[int], convolve: Callable[..., Tensor]) -> nn.Module:
    """Return torchvision's RetinaNet with random weights, whose ResNet-50 is deformable in its last three stages."""
    from torchvision.models.detection import retinanet_resnet50_fpn

    sizes = {"min_size": min(shape[2:]), "max_size": max(shape[2:])}  # so that it does not resize the images
    model = retinanet_resnet50_fpn(weights=None, weights_backbone=None, num_classes=_CLASSES, **sizes)
    for stage in ("layer1", "layer2", "layer3", "layer4"):
        for block in model.backbone.body[stage]:
            # At the default of 1 the first gradients explode, and a few steps take the offsets to tens of pixels.
            nn.init.constant_(block.bn3.weight, 0.1)
            if stage != "layer1":
                block.conv2 = Deformable(block.conv2, convolve)
    return model


def random_batch(shape: Sequence[int], device: torch.device) -> _Batch:
    """Return images of noise, each with boxes whose sides are from a tenth to a half of its own."""
    images, extent = list(torch.rand(tuple(shape), device=device)), torch.tensor([shape[3], shape[2]] * 2)
    targets = []
    for _ in images:
        corner, sides = 0.5 * torch.rand(_BOXES, 2), 0.1 + 0.4 * torch.rand(_BOXES, 2)
        boxes = extent * torch.cat([corner, corner + sides], dim=1)
        targets.append({"boxes": boxes.to(device), "labels": torch.randint(_CLASSES, (_BOXES,)).to(device)})
    return images, targets


def layer_error(model: nn.Module, batch: _Batch) -> float:
    """Return the largest error of any deformable layer on its own inputs, against torchvision in float64.

    The loss alone cannot show a wrong layer, since a new detector's heads all but ignore their input.
    """
    autocast, calls = _autocast(batch), []

    def keep(layer: Any, inputs: tuple[Any, ...], out: Tensor) -> None:
        args = layer.arguments(*inputs)
        leaves = [arg.detach().requires_grad_() if isinstance(arg, Tensor) else arg for arg in args]
        calls.append(Call(autocast()(layer.convolve), leaves, torch.randn_like(out)))

    hooks = [layer.register_forward_hook(keep) for layer in model.modules() if isinstance(layer, Deformable)]
    with torch.no_grad(), autocast():
        model(*batch)
    for hook in hooks:
        hook.remove()
    return max(max(errors(call)) for call in calls)


def _autocast(batch: _Batch) -> Callable[[], torch.autocast]:
    """Return a maker of float16 autocast contexts. They are off on a CPU, where float16 is very slow."""
    image = batch[0][0]
    return functools.partial(torch.autocast, image.device.type, torch.float16, enabled=image.is_cuda)
