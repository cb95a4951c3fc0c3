"""Every version of every op is right in both thread orders, and NVRTC compiles it for three GPUs."""

import dataclasses
import importlib.util
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import perfkit as pk
from perfkit.kernel import compilers
from perfkit.kernel.magic import run_cell
from perfkit.ops import deform_conv, expand_as, lerp

pytestmark = pytest.mark.slow

PACKAGE = Path(pk.__file__).parent
OPS = pytest.mark.parametrize("op", [lerp.OP, expand_as.OP], ids=lambda op: op.name)
LONG_SUMS = {
    "lerp": [{"x": [2, 1], "y": [2, 17001], "weight": 0.5}, {"x": [3, 1], "y": [3, 8], "weight": [8]}],
    "expand_as": [
        {"x": [2, 1], "other": [2, 9001]},
        {"x": [1, 3, 1], "other": [40, 3, 2]},
        {"x": [1, 33], "other": [1001, 33]},
    ],
}

DEFORMED = [{"x": [1, 32, 3, 4], "out_channels": 16, "bias": True}]


def assert_every_version_matches(op, both_passes, dtype):
    for case in LONG_SUMS[op.name]:
        args = op.inputs(**case, dtype=dtype, device="cpu")
        expected = both_passes(op.reference, *args)
        for name, version in op.variants.items():
            for got, want in zip(both_passes(version, *args), expected, strict=True):
                assert (got - want).norm() <= 1e-4 * want.norm(), name


@OPS
def test_every_version_passes_the_full_check(device, op):
    results = pk.sweep(op, op.small_cases, variants=list(op.variants), progress=False)
    assert [(row.variant, row.status) for row in results.rows] == [(name, "ok") for name in op.variants]


@OPS
@pytest.mark.parametrize("reverse", [False, True])
def test_no_version_depends_on_the_order_of_threads(op, both_passes, reverse):
    with pk.emulate(reverse=reverse):
        assert_every_version_matches(op, both_passes, torch.float32)


def scattered(tensor):
    """The same values, transposed in memory, with gaps, and from an address that is not a multiple of 16."""
    order = list(reversed(range(tensor.dim())))
    flat = tensor.new_empty(2 * tensor.numel() + 1)[1::2]
    return flat.view(tensor.shape[::-1]).permute(order).copy_(tensor)


def shifted(tensor):
    """The same values, contiguous from an address that is not a multiple of 16."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


# Each op's cases have a sum that is split, rows that end within a vector, rows that are shorter than one, and
# tensors with no dimensions and no elements.
HARD = {
    "lerp": [
        {"x": [2, 1], "y": [2, 17001], "weight": [2, 17001]},
        {"x": [5, 1, 1], "y": [3, 5, 7, 9], "weight": [9]},
        {"x": [7, 1], "y": [1, 3], "weight": [2, 1, 1]},
        {"x": [3, 1], "y": [3, 16], "weight": 0.25},
        {"x": [], "y": [], "weight": []},
        {"x": [0, 1], "y": [1, 4], "weight": 0.5},
    ],
    "expand_as": [
        {"x": [2, 1], "other": [2, 17001]},
        {"x": [5, 1, 19], "other": [2, 5, 3, 19]},
        {"x": [7, 1], "other": [7, 3]},
        {"x": [], "other": []},
        {"x": [1, 4], "other": [0, 4]},
    ],
}


@OPS
def test_the_plain_versions_are_exact_for_any_broadcast_and_strides(device, op):
    dtype = torch.float16  # which has the longest vectors, and partial sums of another dtype

    def values(tensor, layout):  # quarters, so that only a result is ever rounded
        return layout(torch.randint_like(tensor.detach(), -2, 3) / 4)

    def both_passes(fn, args, upstream):
        out = fn(*args)
        leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
        return out, *torch.autograd.grad(out, leaves, upstream.to(out.dtype))

    for case, layout in itertools.product(HARD[op.name], [torch.clone, shifted, scattered]):
        args = [
            values(arg, layout).requires_grad_(arg.requires_grad) if torch.is_tensor(arg) else arg
            for arg in op.inputs(**case, dtype=dtype, device=device)
        ]
        upstream = values(op.reference(*args), layout)
        wide = [arg.double() if torch.is_tensor(arg) else arg for arg in args]
        expected = [tensor.to(dtype) for tensor in both_passes(op.reference, wide, upstream)]
        for name, version in list(op.variants.items())[:-1]:
            assert all(map(torch.equal, both_passes(version, args, upstream), expected)), (name, case, layout)


@pytest.mark.parametrize("name", ["v0 original", "v4 strided loads", "v5 wide loads"])
def test_a_weight_of_no_dimensions_may_have_a_wider_dtype(device, both_passes, name):
    x, y, _ = lerp.OP.inputs([3, 1], [3, 41], 0.5, torch.float16, device)
    weight = torch.tensor(0.3, device=device, requires_grad=True)
    got = both_passes(lerp.OP.variants[name], x, y, weight)
    torch.testing.assert_close(got, both_passes(torch.lerp, x, y, weight), rtol=0.01, atol=0.01)


def cell(source):
    """The names that a `%%cuda` cell defines when it holds this source."""
    names = {}
    run_cell("", source, names)
    return names


def test_lerps_file_runs_from_a_cell_and_an_edit_to_it_is_checked(device):
    def checked(source):
        mine = lerp.build_version("v4 strided loads", **cell(source))
        op = dataclasses.replace(lerp.OP, variants={"mine": mine})
        return pk.sweep(op, op.small_cases, variants=["mine"], progress=False).rows[0]

    source = (PACKAGE / "ops/lerp/v4_strided_loads.cu").read_text()
    assert checked(source).status == "ok"
    assert checked(source.replace("T(g * complement)", "T(g)")).status == "wrong"
    if device == "cpu":  # the small case reaches the largest block, and only the emulator sees the overrun
        assert "index 512 out of bounds" in checked(source.replace("[1024]", "[512]")).message


def test_a_file_of_expand_as_runs_from_a_cell(device):
    names = cell((PACKAGE / "ops/expand_as/v1_block_per_output.cu").read_text())
    v1 = "v1 merged dims, block per output"
    args = expand_as.OP.inputs([3, 1], [3, 70], torch.float32, device)
    assert pk.check(expand_as.build_version(v1, **names), expand_as.OP.reference, args)
    with pytest.raises(ValueError, match=r"no kernel named expand_by_division\. Replace one of: expand_wide"):
        expand_as.build_version("v2 wide access, warp shuffles", **names)
    with pytest.raises(TypeError, match=r"expand_by_division must be a pk\.Kernel"):
        expand_as.build_version(v1, expand_by_division="my_expand")


@pytest.mark.skipif(
    not (torch.version.cuda and importlib.util.find_spec("cupy")), reason="needs CuPy's NVRTC"
)
@pytest.mark.parametrize("arch", [75, 80, 90])
def test_nvrtc_compiles_every_kernel(arch, monkeypatch, both_passes):
    compiled = set()

    def for_a_gpu(unit, instance, folder, *_):
        made = compilers.compile_cubin(unit, instance, folder, arch)
        assert made.compiler.startswith("NVRTC")
        compiled.add(instance.partition("<")[0])
        return SimpleNamespace(read_bytes=lambda: made.cubin)

    monkeypatch.setattr("perfkit.kernel.emulator.program", for_a_gpu)
    monkeypatch.setattr("perfkit.kernel.emulator.run", for_a_gpu)
    with pk.emulate(arch=arch):
        for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            for op in (lerp.OP, expand_as.OP):
                for case in LONG_SUMS[op.name]:
                    for version in op.variants.values():
                        both_passes(version, *op.inputs(**case, dtype=dtype, device="cpu"))
            for case in DEFORMED:
                for version in deform_conv.OP.variants.values():
                    both_passes(version, *deform_conv.OP.inputs(**case, dtype=dtype, device="cpu"))
            for groups in (1, 8):
                args = deform_conv.OP.inputs([1, 64, 20, 20], 64, dtype, "cpu", offset_groups=groups)
                both_passes(deform_conv.deform_conv2d, *args)
        with pk.emulate(arch=arch, multiprocessors=132):  # too many SMs for one cluster, so the sum is split
            args = expand_as.OP.inputs([1], [2**22], torch.float32, "cpu")
            both_passes(expand_as.OP.variants["v3 split reduction"], *args)
        pk.timing.calibrate._stream(*torch.zeros(2, 64, dtype=torch.uint32), 96, 2, 1, 32, 2, None)
        if arch == 90:
            deform_conv.float64_rate.multiply_adds_per_cycle(torch.device("cpu"))

    folders = ["timing", *(f"ops/{name}" for name in ("_broadcast", "lerp", "expand_as", "deform_conv"))]
    sources = "".join(path.read_text() for folder in folders for path in (PACKAGE / folder).rglob("*.cu*"))
    kernels = set(re.findall(r"__global__ void\s+(?:PK_\w+\s+|__launch_bounds__\(.*?\)\s+)?(\w+)\(", sources))
    lowest = {"sample_and_multiply": 80, "sample_into_wgmma": 90, "patch_scatter": 90, "narrow_scatter": 90}
    lowest["time_float64_products"] = 90
    assert compiled == {name for name in kernels if arch >= lowest.get(name, 0)}
