"""The emulator runs a kernel out of a whole file, and leaves out only what cannot matter to it."""

import pytest
import torch

import perfkit as pk
from perfkit.kernel.emulator import watch
from perfkit.kernel.errors import EmulatorCompileError

pytestmark = pytest.mark.slow


def first_value(source, device, **more):
    pk.Kernel(source, "k", **more)(x := torch.zeros(1, device=device), grid=1, block=1)
    return x.item()


def emulated_error(source, error=EmulatorCompileError):
    with pk.emulate(), pytest.raises(error) as raised:
        first_value(source, "cpu")
    return str(raised.value)


def test_host_code_is_left_out_even_where_it_shares_a_name_with_the_kernels_code(device):
    source = """
    #include <algorithm>
    #include <cublas_v2.h>
    #include <stdio.h>
    #include <vector>
    static cublasHandle_t handle;
    struct Scale {
      float by = 2;
      void upload(cudaEvent_t done) { cudaEventRecord(done); }
      __device__ float operator()(float x) const { return by * x; }
    };
    __global__ void k(float* x) { float handle = 3, launch = 4; *x = Scale()(handle + launch); }
    void launch(float* x) { k<<<1, 1>>>(x); }
    int main() {
      float* x;
      cudaMalloc(&x, 4);
      cublasCreate(&handle);
      launch(x);
    }"""
    assert first_value(source, device) == 14


# Declarations, and an expression that is 1 only if the right one of them is chosen.
CHOICES = {
    "overload": ("__device__ int f(double) { return 0; }\n__device__ int f(float) { return 1; }", "f(0.f)"),
    "specialized function": (
        "template <class T> __device__ int f(T) { return 0; }\ntemplate <> __device__ int f(int) { return 1; }",
        "f(0)",
    ),
    "specialized class": (
        "template <class T> struct S { enum { n }; };\ntemplate <class T> struct S<T*> { enum { n = 1 }; };",
        "S<int*>::n",
    ),
    "specialized variable": (
        "template <int N> constexpr int v = 0;\ntemplate <> constexpr int v<(2 > 1)> = 1;",
        "v<1>",
    ),
    "argument-dependent lookup": (
        "namespace a { enum E {}; __device__ int f(E) { return 1; } }\n__device__ int f(int) { return 0; }",
        "f(a::E())",
    ),
    "operator": (
        "struct S { __device__ operator int() { return 0; } };\n__device__ int operator+(S, int) { return 1; }",
        "S() + 0",
    ),
    "name in parentheses": (
        "using R = int;\n__device__ int f(double) { return 0; }\n__device__ R (f)(int) { return 1; }",
        "f(0)",
    ),
    "less than in a template": (
        "__device__ int f(double) { return 0; }\ntemplate <bool B = 0 < 1> __device__ int f(int) { return B; }",
        "f(0)",
    ),
    "member outside its class": (
        "struct S { int n; __device__ S(); };\n__device__ S::S() : n{1} {}",
        "S().n",
    ),
    "enumerator": ("enum Mode : int { OFF, ON };\nconstexpr int a = 0, b = ON;", "b"),
    "function pointer": ("typedef int (*Step)();\n__device__ int one() { return 1; }", "Step(one)()"),
    "typedef under #if": ("#if 0\ntypedef int T;\n#else\ntypedef float T;\n#endif", "T(0.5) * 2"),
    "CUDA's max before the standard's": ("#include <algorithm>\nusing namespace std;", "max(NAN, 1.f)"),
}


@pytest.mark.parametrize(("declarations", "value"), CHOICES.values(), ids=CHOICES)
def test_the_kernel_gets_the_declaration_that_cpp_chooses(device, declarations, value):
    assert first_value(f"{declarations}\n__global__ void k(float* x) {{ *x = {value}; }}", device) == 1


def test_ptx_and_tensor_cores_may_stand_where_the_kernel_does_not_go(device):
    source = """
    #include <mma.h>
    using namespace nvcuda;
    __global__ void other(half* a) { wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums; }
    __device__ int twice(int x) { asm("add.s32 %0, %0, %0;" : "+r"(x)); return x; }
    __device__ float twice(float x) { return 2 * x; }
    __global__ void k(float* x) {
      if (*x > 0) { wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums; }
      asm volatile("" ::: "memory");
      *x = twice(1.5f);
    }"""
    assert first_value(source, device) == 3


@pytest.mark.parametrize(
    ("header", "line", "thing"),
    [
        ("cuda.h", '__global__ void k(float* x) { asm("mov.f32 %0, 1.0;" : "=f"(*x)); }', "inline PTX"),
        ("mma.h", "__global__ void k(float* x) { nvcuda::wmma::fill_fragment(x, 0); }", "tensor cores"),
        (
            "cub/cub.cuh",
            "using Sum = cub::WarpReduce<int>;\n__global__ void k(float* x) { Sum::TempStorage t; }",
            "CUB",
        ),
        (
            "cooperative_groups.h",
            "__global__ void k(float* x) { cooperative_groups::this_grid().sync(); }",
            "grid sync",
        ),
        ("cuda.h", "__global__ void k(const CUtensorMap* map) {}", "tensor maps"),
        ("curand_kernel.h", "__global__ void k(curandState* state) {}", "cuRAND"),
        ("torch/extension.h", "__global__ void k(torch::PackedTensorAccessor32<float, 1> x) {}", "torch's"),
    ],
)
def test_what_cannot_be_emulated_gets_one_line(header, line, thing):
    message = emulated_error(f"#include <{header}>\n{line}")
    assert message.startswith(f"k.cu:2: error: the emulator cannot run {thing}")
    assert "\n" not in message


def test_a_specialization_that_cannot_be_emulated_is_refused_rather_than_passed_over():
    source = """#include <cub/cub.cuh>
    template <class T> struct Size { static constexpr int n = 0; };
    template <> struct Size<float> { static constexpr int n = sizeof(cub::NullType); };
    __global__ void k(float* x) { *x = Size<float>::n; }"""
    assert emulated_error(source).startswith("k.cu:3: error: the emulator cannot run CUB")


@pytest.mark.parametrize(
    ("source", "opening"),
    [
        ("#include <mma.h>\n__global__ void k(float* x) { *x = missing; }", "k.cu:2: error: .*missing"),
        ("__global__ void k(float* x) {\n*x = (1;\n}", r"k.cu:2: error: this '\(' is never closed"),
        ("constexpr int N = 4\n__global__ void k(float* x) {}", "k.cu:[12]: error: expected"),
        ("struct S {};\n__global__ void k(float* x) {\n*x = max(S(), 1); }", "k.cu:3: error: "),
        ("struct S {};\n__global__ void k(float* x) {\natomicAdd((S*)x, S()); }", "k.cu:3: error: "),
        ('\n#include "config.h"\n__global__ void k(float* x) {}', "k.cu:2: fatal error: .*config.h"),
    ],
)
def test_a_compile_error_opens_with_the_users_line(source, opening):
    with pk.emulate(), pytest.raises(EmulatorCompileError, match=f"^{opening}"):
        first_value(source, "cpu")


def test_a_macro_from_the_options_may_have_a_short_name(device):
    source = "#include <cuda_fp8.h>\n__global__ void k(float* x) { *x = HALF + FLOAT; assert(false); }"
    options = ["-DHALF=0.5", "-DFLOAT", "-DNDEBUG", "--use_fast_math"]
    assert first_value(source, device, options=options) == 1.5


def test_a_header_of_the_users_may_be_named_like_a_librarys(device, tmp_path):
    (tmp_path / "cuda").mkdir()
    (tmp_path / "cuda" / "mine.h").write_text("#define VALUE 5\n")
    source = "#include <cuda/mine.h>\n__global__ void k(float* x) { *x = VALUE; }"
    assert first_value(source, device, options=[f"-I{tmp_path}"]) == 5


def test_shared_memory_may_be_declared_in_a_header(device, tmp_path):
    (tmp_path / "shared.h").write_text("""
    template <class T> __device__ T* dynamic() { extern __shared__ __align__(16) char bytes[]; return (T*)bytes; }
    __device__ float first(float x) {
      __shared__ alignas(16) struct Held { float value; } held;
      if (threadIdx.x == 0) held.value = x;
      __syncthreads();
      return held.value;
    }""")
    (path := tmp_path / "k.cu").write_text("""#include "shared.h"
    extern __shared__ float rows[][2];
    __global__ void k(float* x) {
      dynamic<float>()[threadIdx.x] = x[threadIdx.x];
      float base = first(x[threadIdx.x]);
      x[threadIdx.x] = base + rows[1][threadIdx.x % 2];
    }""")
    x = torch.tensor([1.0, 2, 3, 4], device=device)
    pk.Kernel(path, "k")(x, grid=1, block=4, shared_bytes=16)
    assert x.tolist() == [4, 5, 4, 5]


def test_a_fault_names_its_line_in_a_header_whose_shared_memory_starts_as_nan(tmp_path):
    (header := tmp_path / "my part.h").write_text(
        "__device__ void f(float* x) {\n__shared__ float s; x[s != s] = 1; }"
    )
    source = f'#include "{header}"\n__global__ void k(float* x) {{ f(x); }}'
    assert f"out of range at {header}:2," in emulated_error(source, pk.KernelError)


@pytest.mark.parametrize(("start", "place"), [("\n", "k.cu:2"), ('#line 2 "cell"\n', "cell:2")])
def test_a_fault_in_a_string_names_its_line_and_no_folder(start, place):
    source = start + "__global__ void k(float* x) { x[1] = 1; }"
    assert f"out of range at {place}," in emulated_error(source, pk.KernelError)
    with watch() as activities, pytest.raises(pk.KernelError):
        first_value(source, "cpu")
    assert activities[0].fault.by.line == 2


def test_a_false_assertion_names_its_line_and_thread():
    message = emulated_error("__global__ void k(float* x) {\nassert(*x > 0); }", pk.KernelError)
    assert "the assertion `*x > 0` is false at k.cu:2, in block (0, 0, 0)" in message
