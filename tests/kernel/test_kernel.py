"""pk.Kernel: what it passes, what it refuses, and when it compiles again."""

import struct
import subprocess
import sys
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import perfkit as pk

SCALE = """
template <typename T>
__global__ void scale(const T* __restrict__ x, T* out, int count, pk::Acc<T> factor) {
  long long i = pk::thread_index();
  if (i < count) out[i] = T(pk::Acc<T>(x[i]) * factor);
}
"""
scale = pk.Kernel(SCALE, "scale")


def doubled(x):
    out = torch.empty_like(x)
    scale(x, out, x.numel(), 2, grid=-(-x.numel() // 64), block=64)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_one_source_serves_every_dtype(device, dtype):
    x = torch.randn(200, dtype=dtype, device=device)[3:]
    assert torch.equal(doubled(x), 2 * x)


def test_subnormal_floats_are_not_flushed(device):
    x = torch.tensor([1e-42], device=device)
    assert doubled(x).item() == 2 * x.item() != 0


def test_an_empty_grid_launches_nothing(device):
    assert doubled(torch.empty(0, device=device)).shape == (0,)


def test_each_kind_of_argument_arrives_whole(device):
    source = """
    #include <cstdint>
    #include <cuda_fp16.h>
    typedef unsigned count_t;
    struct Pair { int a; double b; };
    // __global__ void echo(int an_old_signature) {}
    extern "C" __global__ void __launch_bounds__(32) echo(double out[], char a, int64_t b, float c, bool d,
        count_t e, /* a, b */ double f, Pair g, __half h, const float4* absent) {
      double all[] = {(double)a, (double)b, c, (double)d, (double)e, f, (double)g.a, g.b, float(h), (double)!absent};
      for (int i = 0; i < 10; i++) out[i] = all[i] + SHIFT;
    }"""
    out = torch.zeros(10, dtype=torch.float64, device=device)
    args = (7, 2**40, 0.5, True, 2**32 - 1, 0.1, struct.pack("id", -2, 2.5), 1.5, None)
    pk.Kernel(source, "echo")(out, *args, grid=1, block=1, defines={"SHIFT": 0})
    assert out.tolist() == [7, 2**40, 0.5, 1, 2**32 - 1, 0.1, -2, 2.5, 1.5, 1]


def test_grids_of_three_dimensions_and_dynamic_shared_memory(device):
    source = """
    template <int STEP> __global__ void place(int* out) {
      extern __shared__ int shared[];
      int thread = threadIdx.y * blockDim.x + threadIdx.x;
      shared[15000 + thread] = STEP * ((blockIdx.z * gridDim.y + blockIdx.y) * 6 + thread);
      __syncthreads();
      out[(blockIdx.z * gridDim.y + blockIdx.y) * 6 + 5 - thread] = shared[15005 - thread];
    }"""
    out = torch.zeros(36, dtype=torch.int32, device=device)
    pk.Kernel(source, "place")(out, grid=(1, 2, 3), block=(3, 2), shared_bytes=64_000, defines={"STEP": 2})
    assert out.tolist() == list(range(0, 72, 2))


X = torch.ones(4)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((X, X, 4), TypeError, r"takes 4 arguments \(const T\* __restrict__ x, .*but got 3"),
        (
            (X, X.half(), 4, 2),
            TypeError,
            r"argument 2, `T\* out`, takes a torch.float32 tensor, not a torch.float16",
        ),
        ((X, X, 4.0, 2), TypeError, "`int count`, takes an integer, not float 4.0"),
        ((X, X, 4, X), TypeError, "takes a number, not a torch.float32 tensor"),
        ((X, 1, 4, 2), TypeError, "tensor, not int 1"),
        ((X, X, 2**31, 2), OverflowError, "2147483648 does not fit `int count`"),
        ((None, None, 4, 2), TypeError, "needs its template parameter T"),
    ],
)
def test_wrong_arguments_are_named(device, args, error, message):
    with pytest.raises(error, match=message):
        scale(*(arg.to(device) if torch.is_tensor(arg) else arg for arg in args), grid=1, block=4)


@pytest.mark.parametrize(
    ("grid", "block", "message"),
    [(1.0, 4, "integers"), (1, 2048, "1 to 1024 threads"), ((1, 70_000), 4, "65,535"), (-1, 4, "A grid has")],
)
def test_an_impossible_launch_is_refused(grid, block, message):
    with pytest.raises((TypeError, ValueError), match=message):
        scale(X, X, 4, 2, grid=grid, block=block)


def test_cpu_tensors_are_refused_outside_the_emulator():
    with pytest.raises(pk.KernelError, match=r"CPU tensors.*pk.emulate"):
        doubled(X)


def test_a_missing_kernel_lists_those_that_are_there():
    with pytest.raises(ValueError, match=r"no __global__ function named 'scael'. It defines: scale"):
        pk.Kernel(SCALE, "scael")


def test_a_struct_of_the_wrong_size_is_refused(device):
    kernel = pk.Kernel("struct P { int a, b; };\n__global__ void k(float* x, P p) {}", "k")
    with pytest.raises(pk.CompileError, match="4 bytes were passed"):
        kernel(X.to(device), b"1234", grid=1, block=1)


def test_a_compile_error_gives_file_and_line(device, tmp_path):
    path = tmp_path / "my kernel.cu"
    path.write_text("__global__ void k(float* x) {\n\n  x[0] = missing;\n}")
    with pytest.raises(pk.CompileError, match=r"my kernel\.cu:3:.*missing"):
        pk.Kernel(path, "k")(X.to(device), grid=1, block=1)


@pytest.mark.slow
def test_an_edited_file_or_nested_header_is_picked_up(device, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "outer.cuh").write_text('#include "inner.cuh"\n')
    inner, main = tmp_path / "parts" / "inner.cuh", tmp_path / "k.cu"
    inner.write_text("#define VALUE 1\n")
    main.write_text('#include "parts/outer.cuh"\n__global__ void k(float* x) { x[0] = VALUE; }')
    kernel, out = pk.Kernel(str(main), "k"), torch.zeros(1, device=device)

    def result(*more):
        kernel(out, *more, grid=1, block=1)
        return out.item()

    assert result() == 1
    inner.write_text("#define VALUE 20\n")
    assert result() == 20
    main.write_text('#include "parts/outer.cuh"\n__global__ void k(float* x, int n) { x[0] = VALUE + n; }')
    assert result(3) == 23


def test_a_file_saved_on_windows_reads_and_utf16_is_named(device, tmp_path):
    text, path = "// µ\r\n__global__ void k(float* x) {\r\n  x[0] = 5;\r\n}", tmp_path / "k.cu"
    path.write_bytes(text.encode("utf-8-sig"))
    out = torch.zeros(1, device=device)
    pk.Kernel(path, "k")(out, grid=1, block=1)
    assert out.item() == 5
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(ValueError, match="not UTF-8"):
        pk.Kernel(path, "k")


TYPES = st.sampled_from(
    ["const float*", "float *const", "T * __restrict__", "unsigned int", "long long", "pk::Acc<T>"]
)


@given(st.lists(TYPES, max_size=6), st.sampled_from([" ", "\n  ", " /* ), */ ", " // {\n"]))
def test_any_layout_of_a_declaration_parses(types, gap):
    declared = [f"{kind} p{position}" for position, kind in enumerate(types)]
    source = (
        f"template <typename T>{gap}static __global__{gap}void k({gap}{(',' + gap).join(declared)}){gap}{{}}"
    )
    assert repr(pk.Kernel(source, "k")) == f"Kernel k({', '.join(declared)})"


@pytest.mark.slow
def test_importing_needs_no_cupy():
    code = "import sys; sys.modules['cupy'] = None; import perfkit.ops.lerp, perfkit.ops.expand_as; print('fine')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "fine\n"


@pytest.mark.gpu
def test_tensors_on_two_devices_are_named():
    doubled(X.cuda())  # an earlier call with the same dtypes must not vouch for this one
    with pytest.raises(ValueError, match=r"x` is on cuda:0, `T\* out` is on cpu"):
        scale(X.cuda(), X, 4, 2, grid=1, block=4)


@pytest.mark.gpu
def test_it_runs_on_the_current_stream():
    x, side = torch.zeros(64, device="cuda"), torch.cuda.Stream()
    doubled(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(50_000_000)  # on any other stream, the kernel would run before the fill
        out = doubled(x.fill_(1))
    side.synchronize()
    assert out.tolist() == [2] * 64


@pytest.mark.gpu
def test_it_runs_on_a_thread_that_has_not_used_cuda():
    x, out = torch.ones(2, 4, device="cuda")
    scale(x, out, 4, 2, grid=1, block=4)
    thread = threading.Thread(target=lambda: scale(x, out, 4, 3, grid=1, block=4))
    thread.start()
    thread.join()
    assert out.tolist() == [3] * 4


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_it_runs_on_its_tensors_gpu():
    x = torch.randn(100, device="cuda:1")
    assert torch.equal(doubled(x), 2 * x)
    assert torch.cuda.current_device() == 0


def test_the_types_are_the_compilers_where_the_text_misleads(device):
    source = """
    #if 1
    typedef float real;
    #else
    typedef double real;
    #endif
    enum class Mode : short { ADD, SET };
    __global__ void k(real* y, real a, Mode mode
    #ifdef SCALED
      , real scale
    #endif
    ) { y[0] = mode == Mode::SET ? a : 0; }"""
    kernel, y = pk.Kernel(source, "k"), X.to(device, copy=True)
    kernel(y, 2.5, 1, grid=1, block=1)
    assert y[0] == 2.5
    with pytest.raises(TypeError, match=r"argument 1 takes a torch.float32 tensor, not a torch.float64"):
        kernel(y.double(), 2.5, 1, grid=1, block=1)


@pytest.mark.slow
def test_a_define_of_1_is_not_one_of_1_point_0(device):
    kernel, out, found = (
        pk.Kernel("__global__ void k(float* y) { y[0] = V / 2; }", "k"),
        X.to(device, copy=True),
        [],
    )
    for value in (1, 1.0):
        kernel(out, grid=1, block=1, defines={"V": value})
        found.append(out[0].item())
    assert found == [0, 0.5]


def test_tensors_whose_memory_is_not_their_values_are_refused():
    with pk.emulate():
        with pytest.raises(TypeError, match="resolve_neg"):
            doubled(torch.ones(1, dtype=torch.cfloat).conj().imag)
        with FakeTensorMode(), pytest.raises(TypeError, match="fake"):
            doubled(torch.ones(4))


def test_a_lazily_negated_tensor_is_refused_after_a_plain_one(device):
    x = torch.ones(1, dtype=torch.cfloat, device=device)
    doubled(x.imag)
    with pytest.raises(TypeError, match="resolve_neg"):
        doubled(x.conj().imag)


def test_half2_and_shared_memory_declared_outside_the_kernel(device):
    source = """
    #include <device_launch_parameters.h>
    extern __shared__ half2 held[];
    template <int N = 2> __launch_bounds__(N * 32) __global__ void k(const half2* x, pk::Vec<float, N>* out) {
      __shared__ volatile float fixed[4096];
      fixed[threadIdx.x] = 1;
      held[0] = __hfma2(x[0], x[0], __float2half2_rn(fixed[0]));
      out[0] = {__half22float2(held[0]).x, __half22float2(held[0]).y};
    }"""
    x, out = torch.tensor([2, 3], dtype=torch.float16, device=device), torch.zeros(2, device=device)
    pk.Kernel(source, "k")(x, out, grid=1, block=1, shared_bytes=40_000)
    assert out.tolist() == [5, 10]
