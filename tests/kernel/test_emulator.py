"""The emulator finds the faults that a GPU would hide, and survives them."""

import pytest
import torch

import perfkit as pk

REVERSE = """
__global__ void reverse(const float* x, float* out) {
  __shared__ float held[64];
  held[threadIdx.x] = x[threadIdx.x];
  BARRIER;
  if (threadIdx.x >= 32) out[threadIdx.x - 32] = held[63 - threadIdx.x];
}"""


@pytest.mark.parametrize(("barrier", "right"), [("__syncthreads()", [True, True]), ("", [True, False])])
def test_a_missing_barrier_shows_in_one_of_the_two_orders(barrier, right):
    x, found = torch.randn(64), []
    for reverse in (False, True):
        out = torch.zeros(32)
        with pk.emulate(reverse=reverse):
            pk.Kernel(REVERSE, "reverse")(x, out, grid=1, block=64, defines={"BARRIER": barrier})
        found.append(torch.equal(out, x[:32].flip(0)))
    assert found == right


def test_warp_functions_and_atomics_match_a_gpus(device):
    source = """
    __global__ void k(int* out, int* total) {
      int t = threadIdx.x;
      out[t] = __shfl_down_sync(~0u, t, 3, 8);
      out[64 + t] = __shfl_up_sync(~0u, t, 1);
      out[128 + t] = __shfl_sync(~0u, t, 2, 16);
      out[192 + t] = __ballot_sync(~0u, t % 32 < 3);
      out[256 + t] = pk::warp_sum(t);
      atomicAdd(total, t);
    }"""
    out, total = (torch.zeros(shape, dtype=torch.int32, device=device) for shape in ((5, 64), ()))
    pk.Kernel(source, "k")(out, total, grid=2, block=64)
    threads = range(64)
    assert out[0].tolist() == [t + 3 if t % 8 < 5 else t for t in threads]
    assert out[1].tolist() == [t - 1 if t % 32 else t for t in threads]
    assert out[2].tolist() == [t // 16 * 16 + 2 for t in threads]
    assert out[3].tolist() == [0b111] * 64
    assert out[4].tolist() == [sum(range(32))] * 32 + [sum(range(32, 64))] * 32
    assert total.item() == 2 * sum(threads)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "stall"), [(torch.float16, 2048), (torch.bfloat16, 256)])
def test_half_arithmetic_rounds_at_every_step(device, dtype, stall):
    source = "template <class T> __global__ void k(T* x) { for (int i = 0; i < 4096; i++) x[0] += T(1.f); }"
    x = torch.zeros(1, dtype=dtype, device=device)
    pk.Kernel(source, "k")(x, grid=1, block=1)
    assert x.item() == stall


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[threadIdx.x + 1] = 1;", r"write of 4 bytes is out of range at .*k\.cu:2.*thread \(63, 0, 0\)"),
        ("x[0] = x[-1];", "read of 4 bytes is out of range"),
        ("x[1ll << 40] = 1;", "out of range"),
        ("__shared__ float s[8]; s[threadIdx.x] = 1;", "index 8 out of bounds"),
        ("*(float4*)(x + 1) = make_float4(1, 2, 3, 4);", "misaligned"),
        ("int i = threadIdx.x; x[0] = i * 100000000;", "signed integer overflow"),
        ("if (threadIdx.x) __syncthreads(); else __syncwarp();", "deadlock"),
    ],
)
def test_a_fault_is_an_exception_and_leaves_the_tensor_alone(body, message):
    x = torch.zeros(64)
    with pk.emulate(), pytest.raises(pk.KernelError, match=message):
        pk.Kernel(f"__global__ void k(float* x) {{\n{body}\n}}", "k")(x, grid=1, block=64)
    assert not x.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "declaration",
    ["float s[2]", "volatile float a[2][3], s[4]", "pk::Vec<float, 2> v; __shared__ float s[1]"],
)
def test_shared_memory_starts_as_nan_in_every_block(declaration):
    body = f"__shared__ {declaration}; x[blockIdx.x] = s[0]; s[0] = 1;"
    x = torch.zeros(3)
    with pk.emulate():
        pk.Kernel(f"__global__ void k(float* x) {{ {body} }}", "k")(x, grid=3, block=1)
    assert x.isnan().all()


def test_an_endless_loop_is_stopped():
    kernel = pk.Kernel("__global__ void k(volatile float* x) { while (x[0] == 0) {} }", "k")
    with pk.emulate(timeout_s=0.3, sanitize=False), pytest.raises(pk.KernelError, match="did not finish"):
        kernel(torch.zeros(1), grid=1, block=1)


def test_overlapping_tensors_overlap_and_printf_is_heard(capsys):
    kernel = pk.Kernel('__global__ void k(float* a, const float* b) { a[1] = 7; printf("%g", b[0]); }', "k")
    x = torch.zeros(2)
    with pk.emulate():
        kernel(x, x[1:], grid=1, block=1)
    assert (x.tolist(), capsys.readouterr().out) == ([0, 7], "7")


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("PERFKIT_CACHE", str(tmp_path))
    with pk.emulate(), pytest.raises(pk.KernelError, match=r"apt install g\+\+"):
        pk.Kernel("__global__ void k(float* x) {}", "k")(torch.zeros(1), grid=1, block=1)


def test_emulated_code_is_never_timed():
    kernel, x = pk.Kernel("__global__ void k(float* x) {}", "k"), torch.zeros(1)
    with pk.emulate(), pytest.raises(RuntimeError, match="emulator"):
        pk.measure(lambda: kernel(x, grid=1, block=1))
