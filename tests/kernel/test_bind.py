"""bind: a call that is checked and packed once, and then launched with only its tensors."""

import struct
import threading
import weakref

import pytest
import torch

import perfkit as pk
from perfkit.kernel import bind, counting, noting_launches

SOURCE = """
struct Shift { int by; };
template <typename T>
__global__ void affine(char count, const T* x, const T* absent, __nv_bfloat16 factor, Shift shift, T* out) {
  if (threadIdx.x < count) out[threadIdx.x] = x[threadIdx.x] * float(factor) + shift.by + !absent;
}
"""
affine = pk.Kernel(SOURCE, "affine")


def bound(example, count=4, grid=1):
    return bind(affine, count, example, None, 2.0, struct.pack("i", 10), example, grid=grid, block=32)


def test_a_launch_takes_only_the_tensors(device):
    launch = bound(torch.empty(0, device=device))
    for value in (1, 2):
        x, out = torch.full((2, 5), float(value), device=device)
        launch(x, out)
        assert out.tolist() == [2 * value + 11] * 4 + [value]


def test_binding_launches_nothing_and_keeps_no_tensor(device):
    x = torch.ones(4, device=device)
    launch, alive = bound(x), weakref.ref(x)
    assert x.tolist() == [1] * 4
    del x
    assert alive() is None
    launch(*torch.ones(2, 4, device=device))


def test_an_empty_grid_launches_nothing(device):
    x = torch.ones(4, device=device)
    bound(x, grid=0)(x, x)
    assert x.tolist() == [1] * 4


def test_binding_makes_the_checks_of_a_call(device):
    x = torch.ones(4, device=device)
    with pytest.raises(OverflowError, match="300 does not fit `char count`"):
        bound(x, count=300)
    with pytest.raises(TypeError, match="takes an integer"):
        bound(x, count=4.0)
    with pytest.raises(ValueError, match="A grid has"):
        bound(x, grid=-1)


def test_the_emulators_settings_are_those_of_the_launch():
    x = torch.ones(4)
    with pk.emulate():
        launch = bound(x)
    with counting() as counted:
        launch(x, x)
    assert [launch.name for launch in counted] == ["affine"]
    with pytest.raises(pk.KernelError, match="CPU tensors"):
        launch(x, x)


def test_a_launch_is_noted(device):
    pytest.importorskip("cupy", reason="a kernel's resources come from NVRTC")
    x = torch.ones(4, device=device)
    launch = bound(x)
    with noting_launches() as noted:
        launch(x, x)
    assert [(one.instance, one.grid, one.block) for one in noted] == [
        ("affine<float>", (1, 1, 1), (32, 1, 1))
    ]


@pytest.mark.slow
def test_an_edited_header_is_picked_up(device, tmp_path):
    header, path = tmp_path / "value.cuh", tmp_path / "k.cu"
    header.write_text("#define VALUE 1\n")
    path.write_text('#include "value.cuh"\n__global__ void k(float* x) { x[0] = VALUE; }')
    kernel, out = pk.Kernel(path, "k"), torch.zeros(2, device=device)
    first, second = (bind(kernel, out, grid=1, block=1) for _ in range(2))
    first(out)
    header.write_text("#define VALUE 20\n")
    first(out)
    second(out[1:])
    assert out.tolist() == [20, 20]


@pytest.mark.gpu
def test_it_runs_on_a_new_thread_and_in_a_cuda_graph():
    x, out = torch.ones(2, 4, device="cuda")
    launch, graph = bound(x), torch.cuda.CUDAGraph()
    thread = threading.Thread(target=launch, args=(x, out))
    thread.start()
    thread.join()
    assert out.tolist() == [13] * 4
    with torch.cuda.graph(graph):
        launch(x, out)
        bound(x)(out, out)
    x.fill_(2)
    graph.replay()
    assert out.tolist() == [41] * 4
