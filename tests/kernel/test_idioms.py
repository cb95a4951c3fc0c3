"""Launching CUDA as people write it: one small source for each idiom."""

import pytest
import torch

import perfkit as pk
from perfkit.kernel import tensor_map

pytestmark = pytest.mark.slow
HOST_CODE = "#include <vector>\nint main() { return std::vector<int>().size(); }\n"  # which only nvcc takes
BOTH_COMPILERS = pytest.mark.parametrize("host", ["", HOST_CODE], ids=["device code", "host code"])


def needs(major, only=False):
    found = torch.cuda.get_device_capability()[0]
    if found < major or (only and found != major):
        pytest.skip(f"needs compute capability {major}")


@BOTH_COMPILERS
@pytest.mark.parametrize("name", ["fill", "ops::fill", "fill<float, 3>"])
def test_a_static_kernel_in_a_namespace_is_found(device, host, name):
    source = """namespace ops { namespace {
      template <typename T, int N = 1 + 2, int TWICE = 2 * N> static __global__ void fill(T* x) { *x = TWICE; }
    } }"""
    pk.Kernel(host + source, name)(x := torch.zeros(1, device=device), grid=1, block=1)
    assert x.item() == 6


def test_a_launcher_may_have_its_kernels_name(device):
    source = """
    __global__ void fill(float* __restrict__ x, const float value) { *x = value; }
    void fill(float* x, float value, int block) { fill<<<1, block>>>(x, value); }"""
    pk.Kernel(source, "fill")(x := torch.zeros(1, device=device), 3, grid=1, block=1)
    assert x.item() == 3


@pytest.mark.parametrize(
    ("source", "name", "defines"),
    [
        ("template <typename T, int A = 1 << 2, int B = 1> KERNEL", "k", {"B": 2}),
        ("template <int A, typename T, int B> KERNEL", "k<4>", {"B": 2}),
        (
            "template <typename T, int A = 4, int B = 2> __global__ void k(T*);"
            "template <typename T, int A, int B> KERNEL",
            "k",
            {},
        ),
        (
            "template <typename T, int A, int B> KERNEL\ntemplate <typename T, int A, int B> void k(T*, int) {}",
            "k",
            {"A": 4, "B": 2},
        ),
        ("template <typename T> KERNEL\ntemplate <> __global__ void k(int*) {}", "k", {"A": 4, "B": 2}),
        (
            "#define GLOBAL __global__ void\ntemplate <int A> GLOBAL k(float* x) { *x = A * B; }",
            "k",
            {"A": 4, "B": 2},
        ),
        ('auto text = R"(\n/* )";\n__global__ auto k(float* x) -> void { *x = 8; } /**/', "k", {}),
    ],
    ids=["shift", "some in the name", "prototype", "launcher", "specialization", "macro", "raw string"],
)
def test_a_template_is_read_however_it_is_declared(device, source, name, defines):
    kernel = pk.Kernel(source.replace("KERNEL", "__global__ void k(T* x) { *x = A * B; }"), name)
    kernel(x := torch.zeros(1, device=device), grid=1, block=1, defines=defines)
    assert x.item() == 8


@pytest.mark.parametrize(
    ("inactive", "message"),
    [("int A = 1, int B = 1", "needs its template parameter A"), ("int B, int A", "Name it with")],
)
def test_nothing_is_taken_from_a_branch_that_the_compiler_skips(device, inactive, message):
    source = f"#if 0\ntemplate <{inactive}>\n#else\ntemplate <int A = 4, int B = 1>\n#endif\n"
    source += "__global__ void k(float* x) { *x = A - B; }"
    x = torch.zeros(1, device=device)
    with pytest.raises(TypeError, match=message):
        pk.Kernel(source, "k")(x, grid=1, block=1, defines={"B": 2})
    pk.Kernel(source, "k<5, 2>")(x, grid=1, block=1)
    assert x.item() == 3


@BOTH_COMPILERS
def test_a_macro_that_the_source_replaces_is_an_error(device, host):
    source, x = host + "#define N 16\n__global__ void k(float* x) { *x = N; }", torch.zeros(1, device=device)
    for options, defines in [([], {"N": 32}), (["-DN=32"], {})]:
        with pytest.raises(pk.CompileError, match="Put it under #ifndef N"):
            pk.Kernel(source, "k", options)(x, grid=1, block=1, defines=defines)
    pk.Kernel(source.replace("#define N 16", "#ifndef N\n#define N 16\n#endif"), "k", "-DN=32")(
        x, grid=1, block=1
    )
    assert x.item() == 32


def test_an_edit_to_a_header_that_an_option_includes_is_picked_up(device, tmp_path):
    (header := tmp_path / "first.h").write_text("#define VALUE 1")
    kernel = pk.Kernel("__global__ void k(float* x) { *x = VALUE; }", "k", ["-include", header])
    kernel(x := torch.zeros(2, device=device), grid=1, block=1)
    header.write_text("#define VALUE 20")
    kernel(x[1:], grid=1, block=1)
    assert x.tolist() == [1, 20]


def test_a_reference_is_refused(device):
    with pytest.raises(TypeError, match="`const int& n`, is a reference"):
        pk.Kernel("__global__ void k(float* x, const int& n) {}", "k")(
            torch.ones(1, device=device), 1, grid=1, block=1
        )


def test_a_butterfly_shuffle_reads_earlier_groups_and_not_later_ones(device):
    source = "__global__ void k(int* x) { x[threadIdx.x] = __shfl_xor_sync(~0u, threadIdx.x, 16, 16); }"
    pk.Kernel(source, "k")(x := torch.zeros(32, dtype=torch.int32, device=device), grid=1, block=32)
    assert x.tolist() == 2 * list(range(16))


def test_a_kernel_that_a_macro_defines_is_checked_like_any_other(device):
    source = "#define FILL(T) __global__ void fill_##T(T* x, T value) { *x = value; }\nFILL(int) FILL(float)"
    kernel, x = pk.Kernel(source, "fill_int"), torch.zeros(1, dtype=torch.int32, device=device)
    kernel(x, 7, grid=1, block=1)
    assert x.item() == 7
    with pytest.raises(TypeError, match="argument 2 takes an integer"):
        kernel(x, 7.5, grid=1, block=1)
    with pytest.raises(TypeError, match="takes 2 arguments, but got 1"):
        kernel(x, grid=1, block=1)


@BOTH_COMPILERS
def test_include_folders_and_macros_come_from_the_options(device, host, tmp_path):
    (header := tmp_path / "base.h").write_text("#define BASE 1\n")
    source = "#include <base.h>\n__global__ void k(float* x) { *x = BASE + EXTRA; }"
    kernel = pk.Kernel(host + source, "k", options=["-O3", "-I", tmp_path, "-DEXTRA=2"])
    kernel(x := torch.zeros(2, device=device), grid=1, block=1)
    header.write_text("#define BASE 10\n")
    kernel(x[1:], grid=1, block=1)
    assert x.tolist() == [3, 12]


@BOTH_COMPILERS
def test_constants_are_set_at_each_launch(device, host):
    source = """
    namespace filter { __constant__ float taps[2][2]; }
    static __constant__ int shift;
    __global__ void k(float* x) { x[threadIdx.x] = filter::taps[0][threadIdx.x] + shift; }"""
    kernel, x = pk.Kernel(host + source, "k"), torch.zeros(2, device=device)

    def launch(taps, shift):
        constants = {"filter::taps": taps, "shift": torch.tensor(shift, dtype=torch.int32)}
        kernel(x, grid=1, block=2, constants=constants)
        return x.tolist()

    assert launch(torch.arange(4.0, device=device), 10) == [10, 11]
    assert launch(torch.arange(4.0)[::2], 20) == [20, 22]
    with pytest.raises(ValueError, match="`filter::taps` holds 16 bytes, and its tensor has 20"):
        launch(torch.ones(5), 0)
    with pytest.raises(TypeError, match=r"`filter::taps` takes a torch.float32 tensor"):
        launch(torch.ones(4).half(), 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrow_floats_pass_as_tensors_and_as_numbers(device, dtype):
    source = (
        "template <typename T> __global__ void k(const T* x, T by, float* y) { *y = float(*x) * float(by); }"
    )
    x, y = torch.tensor([1.5], device=device).to(dtype), torch.zeros(1, device=device)
    pk.Kernel(source, "k")(x, -2, y, grid=1, block=1)
    assert y.item() == -3


def test_a_pointer_to_a_struct_takes_any_tensor_and_one_to_rows_takes_their_dtype(device):
    source = "struct Point { int id; float x; };\n__global__ void k(Point* p, float (*rows)[2]) { p->x = rows[1][0]; }"
    kernel, point = pk.Kernel(source, "k"), torch.zeros(8, dtype=torch.uint8, device=device)
    kernel(point, torch.arange(4.0, device=device), grid=1, block=1)
    assert point.view(torch.float32).tolist() == [0, 2]
    with pytest.raises(TypeError, match=r"takes a torch.float32 tensor"):
        kernel(point, point, grid=1, block=1)


def test_the_source_of_a_torch_extension(device):
    source = """
    #include <torch/extension.h>
    template <typename scalar_t> __global__ void twice(scalar_t* x) { x[threadIdx.x] += x[threadIdx.x]; }
    void run(torch::Tensor x) {
      AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "run", [&] { twice<<<1, x.numel()>>>(x.data_ptr<scalar_t>()); });
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }"""
    pk.Kernel(source, "twice")(x := torch.arange(4, dtype=torch.float16, device=device), grid=1, block=4)
    assert x.tolist() == [0, 2, 4, 6]


@pytest.mark.gpu
def test_wmma():
    source = """
    #include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void k(const half* a, const half* b, float* c) {
      fragment<matrix_a, 16, 16, 16, half, row_major> left;
      fragment<matrix_b, 16, 16, 16, half, row_major> right;
      fragment<accumulator, 16, 16, 16, float> sum;
      load_matrix_sync(left, a, 16), load_matrix_sync(right, b, 16), fill_fragment(sum, 0);
      mma_sync(sum, left, right, sum);
      store_matrix_sync(c, sum, 16, mem_row_major);
    }"""
    (a, b), c = torch.randint(-4, 5, (2, 16, 16), device="cuda").half(), torch.zeros(16, 16, device="cuda")
    pk.Kernel(source, "k")(a, b, c, grid=1, block=32)
    assert torch.equal(c, a.float() @ b.float())


@pytest.mark.gpu
def test_wgmma():
    needs(9, only=True)
    source = """
    __global__ void k(float* y) {
      __shared__ __align__(128) half twos[4096];
      for (int i = threadIdx.x; i < 4096; i += 128) twos[i] = 2;
      asm volatile("fence.proxy.async;" ::: "memory");
      __syncthreads();
      uint64_t tile = (__cvta_generic_to_shared(twos) & 0x3ffff) >> 4 | 8ull << 16 | 16ull << 32;
      float d[4] = {};
      asm volatile("wgmma.fence.sync.aligned;"
                   "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %4, 1, 1, 1, 0, 0;"
                   "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                   : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(tile) : "memory");
      y[threadIdx.x] = d[0] + d[1] + d[2] + d[3];
    }"""
    pk.Kernel(source, "k")(y := torch.zeros(128, device="cuda"), grid=1, block=128)
    assert y.tolist() == [4 * 16 * 2 * 2] * 128


@pytest.mark.gpu
@BOTH_COMPILERS
@pytest.mark.parametrize(
    ("declared", "address"), [("const __grid_constant__ CUtensorMap", "&map"), ("const CUtensorMap*", "map")]
)
def test_a_tensor_map_copies_a_tile(host, declared, address):
    needs(9)
    source = """
    #include <cuda.h>
    __global__ void k(int row, DECLARED map, float* y) {
      __shared__ __align__(128) float tile[16];
      __shared__ uint64_t barrier;
      unsigned to = __cvta_generic_to_shared(tile), done = __cvta_generic_to_shared(&barrier);
      asm volatile("{ .reg .pred arrived;"
                   "mbarrier.init.shared.b64 [%1], 1; fence.proxy.async;"
                   "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 64;"
                   "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                   "  [%0], [%2, {%3, %4}], [%1];"
                   "wait: mbarrier.try_wait.parity.shared.b64 arrived, [%1], 0; @!arrived bra wait; }"
                   :: "r"(to), "r"(done), "l"(ADDRESS), "r"(4), "r"(row) : "memory");
      for (int i = 0; i < 16; i++) y[i] = tile[i];
    }"""
    x, y = torch.randn(6, 32, device="cuda")[:, :20], torch.zeros(2, 8, device="cuda")
    defines = {"DECLARED": declared, "ADDRESS": address}
    pk.Kernel(host + source, "k")(3, tensor_map(x, (2, 8)), y, grid=1, block=1, defines=defines)
    assert torch.equal(y, x[3:5, 4:12])


@pytest.mark.parametrize(
    ("x", "box", "swizzle", "message"),
    [
        (torch.ones(8, 8), (8,), 0, "a box with as many"),
        (torch.ones(8, 8).t(), (4, 4), 0, "contiguous"),
        (torch.ones(8, 7), (4, 4), 0, "multiples of 16 bytes"),
        (torch.ones(8, 8), (4, 3), 0, "a multiple of 16 bytes"),
        (torch.ones(8, 64), (4, 64), 128, "no longer than the swizzle"),
    ],
)
def test_a_tensor_map_names_the_rule_that_is_broken(x, box, swizzle, message):
    with pytest.raises(ValueError, match=message):
        tensor_map(x, box, swizzle)


@pytest.mark.gpu
def test_cub():
    source = """
    #include <cub/cub.cuh>
    __global__ void k(int* x) {
      __shared__ cub::BlockScan<int, 64>::TempStorage room;
      cub::BlockScan<int, 64>(room).InclusiveSum(x[threadIdx.x], x[threadIdx.x]);
    }"""
    pk.Kernel(source, "k")(x := torch.ones(64, dtype=torch.int32, device="cuda"), grid=1, block=64)
    assert x.tolist() == list(range(1, 65))
