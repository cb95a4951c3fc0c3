"""The model and the inputs that are studied."""

import atexit
import copy
import logging
import os
import shutil
import tempfile
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

WEIGHTS_VARIABLE = "PERFKIT_RESNET50"


def resnet50(device: torch.device) -> nn.Module:
    """timm/resnet50.a1_in1k, from the hub or from the file that PERFKIT_RESNET50 names. On "meta", no weights."""
    with torch.device("meta"):
        model = torchvision.models.resnet50().eval()  # timm's has the same layers, by the same names
    if device.type != "meta":
        file = os.environ.get(WEIGHTS_VARIABLE) or hf_hub_download(
            "timm/resnet50.a1_in1k", "model.safetensors"
        )
        model.to_empty(device=device).load_state_dict(load_file(file))
    return model


def images(count: int, device: torch.device) -> Tensor:
    """Noise with detail at every scale, as a photograph has. On a CPU they are few and small, to be quick."""
    count, size = (min(count, 2), 64) if device.type == "cpu" else (count, 224)
    generator = torch.Generator().manual_seed(0)
    scales = [torch.randn(count, 3, cells, cells, generator=generator).to(device) for cells in (2, 7, 21, 56)]
    return torch.stack([F.interpolate(each, size, mode="bilinear") for each in scales]).sum(0) * 0.7


def exported(model: nn.Module, x: Tensor) -> Path:
    """`model` as an ONNX file in a temporary folder."""
    path = Path(tempfile.mkdtemp(prefix="perfkit-"), "model.onnx")
    atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the optional packages that it lacks
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        torch.onnx.export(copy.deepcopy(model).cpu(), (x.cpu(),), path, dynamo=True, verbose=False)
    return path
