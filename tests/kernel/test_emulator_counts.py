"""The emulator's counts by source line equal those worked out from the rules of the hardware."""

import pytest
import torch

import perfkit as pk
from perfkit.kernel import LineCounts, counting, target
from perfkit.kernel.magic import run_cell

pytestmark = pytest.mark.slow


def counted(source, *args, grid=1, block=32, **more) -> dict[str, LineCounts]:
    """Launch the kernel `k`, and return the counts of each line that ends in a comment, by that comment."""
    with counting() as launches:
        pk.Kernel(source, "k")(*args, grid=grid, block=block, **more)
    return {line.text.partition("// ")[2]: line for line in launches[0].lines if "// " in line.text}


def sectors(line):
    return line.global_requests, line.sectors, line.fewest_sectors


def wavefronts(line):
    return line.shared_requests, line.wavefronts, line.fewest_wavefronts


def steps(line):
    return line.warp_steps, line.lane_steps, line.possible_lane_steps


COPY = """__global__ void k(const float* x, float* y, int stride) {
  float value = x[threadIdx.x * stride];  // load
  y[threadIdx.x] = value;  // store
}"""


@pytest.mark.parametrize(
    ("stride", "offset", "expected"),
    [
        (1, 0, (4, 4)),
        (2, 0, (8, 4)),
        (32, 0, (32, 4)),
        (0, 0, (1, 1)),
        (1, 1, (5, 4)),
        (1, 4, (5, 4)),
        (1, 8, (4, 4)),
    ],
)
def test_sectors_follow_the_stride_and_the_offset_of_a_view(stride, offset, expected):
    storage = torch.arange(2048.0)
    lines = counted(COPY, storage[offset:], storage[1024:], stride)
    assert sectors(lines["load"]) == (1, *expected)
    assert sectors(lines["store"]) == (1, 4, 4)
    assert (lines["load"].file, lines["load"].line) == ("", 2)
    assert storage[1025] == offset + stride


@pytest.mark.parametrize(("pad", "ways"), [(0, 32), (1, 1)])
def test_padding_a_transposes_tile_removes_its_bank_conflicts(pad, ways):
    source = """__global__ void k(const float* x, float* y, int n) {
      __shared__ float tile[32][32 + PAD];
      int tx = threadIdx.x, left = blockIdx.x * 32, top = blockIdx.y * 32;
      for (int r = threadIdx.y; r < 32; r += 8) tile[r][tx] = x[(top + r) * n + left + tx];  // in
      __syncthreads();
      for (int r = threadIdx.y; r < 32; r += 8) y[(left + r) * n + top + tx] = tile[tx][r];  // out
    }"""
    x, y, rows = torch.randn(256, 256), torch.empty(256, 256), 256 * 256 // 32
    lines = counted(source, x, y, 256, grid=(8, 8), block=(32, 8), defines={"PAD": pad})
    assert torch.equal(y, x.T)
    assert sectors(lines["in"]) == sectors(lines["out"]) == (rows, 4 * rows, 4 * rows)
    assert wavefronts(lines["in"]) == (rows, rows, rows)
    assert wavefronts(lines["out"]) == (rows, ways * rows, rows)


def test_banks_broadcast_and_serve_wide_accesses_in_parts():
    source = """__global__ void k(float* y) {
      extern __shared__ float s[];
      int i = threadIdx.x;
      float a = s[7];  // 1 1 broadcast
      a = s[2 * i];  // 2 1 stride
      a = s[i / 16 * 32];  // 2 1 two words of a bank
      char c = ((char*)s)[i];  // 1 1 bytes of a word
      double d = ((double*)s)[i];  // 2 2 doubles
      d = ((double*)s)[2 * i];  // 4 2 strided doubles
      d = ((double*)s)[i / 2];  // 1 1 doubles in pairs
      float4 v = ((float4*)s)[i];  // 4 4 vectors
      v = ((float4*)s)[2 * i];  // 8 4 strided vectors
      v = ((float4*)s)[0];  // 2 2 one vector
    }"""
    lines = counted(source, torch.empty(1), shared_bytes=1024)
    assert len(lines) == 10
    for comment, line in lines.items():
        assert wavefronts(line) == (1, *map(int, comment.split()[:2])), comment


def test_vectors_and_structs_move_as_on_a_gpu():
    source = """struct Four { float a, b, c, d; };
    __device__ float4 twice(float4 v) { return make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w); }
    __global__ void k(const float4* x, float4* y, half* h) {
      int i = threadIdx.x;
      auto same = [](float4 v) { return v; };
      y[i] = x[i];  // 2 32 32 copy
      y[i] = twice(x[i]);  // 2 32 32 function
      y[i] = same(x[i]);  // 2 32 32 lambda
      y[i] = __ldg(x + i);  // 2 32 32 hint
      y[i] = make_float4(1, 2, 3, i);  // 1 16 16 made
      pk::store_as(y + i, pk::load_as<pk::Vec<float, 4>>(x + i));  // 2 32 32 helpers
      float sum = x[i].x + x[i].y * x[i].y + x[i].z + x[i].w;  // 1 16 16 all members
      sum += x[i + 32].y;  // 1 16 4 one member
      Four four = ((const Four*)x)[i];  // 4 64 16 not aligned
      float3 three = ((const float3*)x)[i];  // 3 36 12 three
      h[i] = __float2half(sum);  // 1 2 2 conversion
      h[i] = h[i] + h[i + 32];  // 3 6 6 halves
      ((half2*)h)[i] = __hneg2(((half2*)h)[i]);  // 2 8 8 pairs
    }"""
    lines = counted(source, torch.randn(64, 4), torch.empty(32, 4), torch.zeros(64).half())
    assert len(lines) == 13
    for comment, line in lines.items():
        assert sectors(line) == tuple(map(int, comment.split()[:3])), comment


def test_three_reductions_differ_in_divergence_and_in_bank_conflicts():
    source = """__global__ void k(float* y) {
      __shared__ float s[64];
      int i = threadIdx.x;
      for (int d = 1; d < 64; d *= 2, __syncthreads())
        if (i % (2 * d) == 0)
          s[i] += s[i + d];  // interleaved
      for (int d = 1; d < 64; d *= 2, __syncthreads())
        if (2 * d * i < 64)
          s[2 * d * i] += s[2 * d * i + d];  // strided
      for (int d = 32; d > 0; d /= 2, __syncthreads())
        if (i < d)
          s[i] += s[i + d];  // sequential
    }"""
    lines = counted(source, torch.empty(1), block=64)
    assert steps(lines["interleaved"]) == (11, 63, 11 * 32)
    assert steps(lines["strided"]) == steps(lines["sequential"]) == (6, 63, 6 * 32)
    assert wavefronts(lines["interleaved"]) == (33, 33, 33)
    assert wavefronts(lines["strided"]) == (18, 33, 18)
    assert wavefronts(lines["sequential"]) == (18, 18, 18)


def test_atomics_count_by_address_and_shared_ones_by_block():
    source = """__device__ unsigned finished;
    __global__ void k(int* bins, half* total) {
      __shared__ int own[4];
      atomicAdd(&own[threadIdx.x % 4], 1);  // shared
      atomicAdd(&bins[threadIdx.x % 8], 1);  // global
      atomicCAS(bins + 8, 0, 1), atomicMax(bins + 8, 2);  // two
      atomicAdd(total, half(1));  // half
      atomicInc(&finished, 1000);  // variable
    }"""
    lines = counted(source, torch.zeros(9, dtype=torch.int32), torch.zeros(1).half(), grid=3, block=64)
    assert {name: (n.atomics, n.most_on_one_address, n.shared_atomics) for name, n in lines.items()} == {
        "shared": (192, 16, 192),
        "global": (192, 24, 0),
        "two": (384, 384, 0),
        "half": (192, 192, 0),
        "variable": (192, 192, 0),
    }
    assert not any(line.global_requests or line.shared_requests for line in lines.values())


def test_lanes_part_at_a_branch_and_rejoin_in_the_same_turn_of_a_loop():
    source = """__device__ void put(float* y) {
      *y = 0;  // called
    }
    __global__ void k(float* y) {
      int i = threadIdx.x;
      if (i % 4 == 0)
        put(y + i);
      else
        put(y + i);
      for (int turn = 0; turn < 4; turn++) {
        if (i / 8 != turn) continue;
        y[i] = 1;  // in turns
      }
      for (int outer = 0; outer < 3; outer++) {
        for (int inner = 0; inner < i / 8; inner++)
          y[32 * outer + i] = 2;  // ragged
        y[i] = 3;  // rejoined
      }
      int turn = 0;
      while (true) {
        y[32 * turn + i] = 4;  // top
        if (++turn == 5) break;
        if ((i + turn) % 2)
          y[i] = 5;  // bottom
      }
      if (i >= 8) return;
      y[i] = 6;  // left
    }"""
    lines = counted(source, torch.empty(160))
    assert steps(lines["called"]) == (2, 32, 64)
    assert sectors(lines["in turns"]) == (4, 4, 4)
    assert sectors(lines["ragged"]) == (9, 18, 18)
    assert steps(lines["ragged"]) == (9, 3 * (24 + 16 + 8), 9 * 32)
    assert sectors(lines["rejoined"]) == (3, 12, 12)
    assert sectors(lines["top"]) == (5, 20, 20)
    assert steps(lines["bottom"]) == (4, 64, 128)
    assert steps(lines["left"]) == (1, 8, 32)


def test_headers_declarations_and_a_short_warp_are_no_divergence():
    source = """__global__ void k(float* y) {
      __shared__ float s[40]; extern __shared__ float more[];  // declared
      int larger = max(int(threadIdx.x), 9);  // max
      y[threadIdx.x] = __shfl_down_sync(__activemask(), larger, 4);  // shuffle
    }"""
    lines = counted(source, torch.empty(40), block=40)
    assert all(line.lane_steps == line.possible_lane_steps for line in lines.values())
    assert sectors(lines["shuffle"]) == (2, 5, 5)


def test_the_last_branch_of_a_kernel_has_only_its_own_lanes():
    source = """__global__ void k(float* y) {
      if (threadIdx.x < 8) {
        y[threadIdx.x] = 0;  // last
      }
    }"""
    assert steps(counted(source, torch.empty(8), block=64)["last"]) == (1, 8, 32)


def test_races_long_loops_and_recursion_do_not_stop_it():
    source = """__device__ int depth(int n) { return n ? 1 + depth(n - 1) : 0; }
    __global__ void k(float* y) {
      __shared__ volatile float s[64];
      int i = threadIdx.x;
      s[i] += s[i + 16];
      y[0] = i + depth(120);
      for (int turn = 0; turn < 400; turn++) __syncwarp(), __syncthreads();
      for (int turn = 0; turn < 5000; turn++)
        y[i] = turn;  // all
      if (i == 0)
        for (int turn = 0; turn < 600000; turn++)
          y[0] = turn;  // one
      __syncwarp();
      y[i] = 0;  // after
    }"""
    lines = counted(source, torch.empty(32))
    assert sectors(lines["all"]) == (5000, 20000, 20000)
    assert steps(lines["one"]) == (600000, 600000, 32 * 600000)
    assert sectors(lines["after"]) == (1, 4, 4)


@pytest.mark.parametrize(
    ("case", "message"), [(0, "a read is out of range at k.cu:4"), (1, "a write is out of range at k.cu:5")]
)
def test_an_access_out_of_range_names_its_line(case, message):
    source = """__global__ void k(float* y, int which) {
      __shared__ float s[31], next[32];
      float* p = s;
      if (which == 0) s[0] = __ldg(y + threadIdx.x);
      if (which == 1) p[threadIdx.x] = 0;
    }"""
    with pytest.raises(pk.KernelError, match=rf"{message}, in block \(0, 0, 0\), thread \(31, 0, 0\)"):
        counted(source, torch.empty(31), case)


def test_what_cannot_be_emulated_is_refused_and_not_counted_as_nothing():
    with pytest.raises(pk.CompileError, match="cannot run tensor cores"):
        counted("__global__ void k(float* x) { nvcuda::wmma::fill_fragment(x, 0); }", torch.empty(1))


def test_a_users_header_has_its_own_lines(tmp_path):
    (tmp_path / "get.cuh").write_text(
        "#pragma once\n__device__ float get(const float* x) {\n  return __ldg(x);\n}"
    )
    (path := tmp_path / "main.cu").write_text(
        '#include "get.cuh"\n__global__ void k(float* x) {\n  x[threadIdx.x] = get(x + 2 * threadIdx.x);\n}'
    )
    with counting() as launches:
        pk.Kernel(path, "k")(torch.zeros(64), grid=1, block=32)
    assert [(n.file, n.line, n.text, n.sectors) for n in launches[0].lines if n.sectors] == [
        ("get.cuh", 3, "return __ldg(x);", 8),
        ("main.cu", 3, "x[threadIdx.x] = get(x + 2 * threadIdx.x);", 4),
    ]


def test_a_cells_lines_are_numbered_from_its_magic():
    run_cell("", COPY, namespace := {})
    with counting() as launches:
        namespace["k"](torch.zeros(32), torch.zeros(32), 1, grid=1, block=32)
    assert [(n.file, n.line, n.text) for n in launches[0].lines if n.sectors] == [
        ("", 3, "float value = x[threadIdx.x * stride];  // load"),
        ("", 4, "y[threadIdx.x] = value;  // store"),
    ]


def test_it_lists_a_backward_pass_and_nests_with_emulate():
    kernel = pk.Kernel(COPY, "k")

    class Copy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            kernel(x, y := torch.empty(32), 1, grid=1, block=32)
            return y

        @staticmethod
        def backward(ctx, grad):
            with pk.emulate():
                kernel(grad, y := torch.empty(32), 1, grid=2, block=32)
            return y

    with pk.emulate(arch=80, multiprocessors=7), counting() as launches:
        assert target(torch.device("cpu")) == (80, 7)
        Copy.apply(torch.zeros(32, requires_grad=True)).backward(torch.ones(32))
    assert [(n.name, n.instance, n.grid, n.block) for n in launches] == [
        ("k", "k", (1, 1, 1), (32, 1, 1)),
        ("k", "k", (2, 1, 1), (32, 1, 1)),
    ]
