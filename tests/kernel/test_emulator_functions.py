"""CUDA's built-in functions and types give the same results in the emulator as on a GPU."""

import math
import os

import pytest
import torch

import perfkit as pk

pytestmark = pytest.mark.slow
GROUPS = """#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;
"""


def evaluate(expressions, device, threads=1, header="", setup=""):
    """Return, for each expression, its value in each thread `t`."""
    stores = "".join(f"out[{row * threads} + t] = {text};\n" for row, text in enumerate(expressions))
    source = f"{header}__global__ void k(double* out) {{ int t = threadIdx.x; {setup}\n{stores} }}"
    out = torch.zeros(len(expressions), threads, dtype=torch.float64, device=device)
    pk.Kernel(source, "k")(out, grid=1, block=threads)
    return dict(zip(expressions, out.tolist(), strict=True))


def by_thread(expected, threads):
    return {text: [value(t) for t in range(threads)] for text, value in expected.items()}


def test_blocks_and_tiles(device):
    setup = """auto block = cg::this_thread_block();
    cg::thread_block_tile<8> tile = cg::tiled_partition<8>(cg::tiled_partition<32>(block));
    cg::thread_group four = cg::tiled_partition(block, 4);
    block.sync(), cg::sync(tile), four.sync();"""
    expected = {
        "block.thread_rank() + block.size()": lambda t: t + 64,
        "cg::tiled_partition<16>(block).meta_group_rank()": lambda t: t // 16,
        "four.thread_rank()": lambda t: t % 4,
        "tile.shfl(t, 1)": lambda t: t // 8 * 8 + 1,
        "tile.shfl_down(t, 3)": lambda t: t + 3 if t % 8 < 5 else t,
        "tile.shfl_up(float2{0, float(t)}, 1).y": lambda t: t - 1 if t % 8 else t,
        "tile.ballot(t % 8 < 2)": lambda t: 3,
        "cg::reduce(tile, t, cg::plus<int>())": lambda t: t // 8 * 64 + 28,
        "cg::reduce(tile, float(t), cg::greater<float>())": lambda t: t | 7,
        "cg::exclusive_scan(tile, 2)": lambda t: t % 8 * 2,
    }
    assert evaluate(expected, device, 64, GROUPS, setup) == by_thread(expected, 64)


def test_the_lanes_that_take_a_branch_are_a_coalesced_group(device):
    setup = """int rank = -1, total = -1;
    if (t % 3 == 0) {
      cg::coalesced_group active = cg::coalesced_threads();
      rank = active.thread_rank(), total = cg::reduce(active, t, cg::plus<int>());
    }"""
    expected = {"rank": lambda t: -1 if t % 3 else t // 3, "total": lambda t: -1 if t % 3 else 165}
    assert evaluate(expected, device, 32, GROUPS, setup) == by_thread(expected, 32)


def test_votes_and_matches(device):
    expected = {
        "__syncthreads_count(t < 40)": lambda t: 40,
        "__syncthreads_and(t < 40) != 0": lambda t: 0,
        "__syncthreads_or(t == 63) != 0": lambda t: 1,
        "__match_any_sync(~0u, t / 16)": lambda t: 0xFFFF << (t & 16),
    }
    assert evaluate(expected, device, 64) == by_thread(expected, 64)


def test_integer_and_float_intrinsics(device):
    expected = {
        "__clz(0) + __clz(256)": 55,
        "__brev(6)": 0x60000000,
        "__byte_perm(0x33221100, 0x77665544, 0x1750)": 0x11775500,
        "__funnelshift_l(0x80000000, 1, 1)": 3,
        "__dp4a(0x01ff0203, 0x01020304, 5)": 22,
        "__mul24(-3, 5)": -15,
        "__float2int_rn(2.5f)": 2,
        "__float2int_rd(-0.5f)": -1,
        "__float2int_rz(1e20f)": 2**31 - 1,
        "__float2uint_rn(-3.f)": 0,
        "__int2float_ru(16777217)": 16777218,
        "__uint_as_float(0x40000000)": 2,
    }
    assert evaluate(expected, device) == {text: [value] for text, value in expected.items()}


@pytest.mark.parametrize(("name", "ulp"), [("half", 2**-10), ("bfloat16", 2**-7)])
def test_half_functions(device, name, ulp):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs compute capability 8")
    setup = f"auto two = __float2{name}(2.f); auto pair = __floats2{name}2_rn(4.f, -1.f);"
    expected = {
        "float(hrsqrt(two * two))": 0.5,
        "float(-two * two)": -4,
        f"float(__hmax(two, __float2{name}(NAN)))": 2,
        f"float(__float2{name}_ru(1.0001f))": 1 + ulp,
        f"float(__float2{name}_rz(-1.0001f))": -1,
        f"__{name}2int_rn(__hfma(two, two, two))": 6,
        "__hlt(two, two + two)": 1,
        "__low2float(__hfma2(pair, pair, pair))": 20,
        "__high2float(__habs2(pair) / __lowhigh2highlow(pair))": 0.25,
        f"__{name}22float2(__hgt2(pair, __{name}2{name}2(two))).x": 1,
    }
    assert evaluate(expected, device, setup=setup) == {text: [value] for text, value in expected.items()}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16])
def test_a_conversion_rounds_to_even_and_only_float8_saturates(device, dtype):
    source = """template <class T> __global__ void k(const float* x, T* narrow, float* wide) {
      int i = pk::thread_index();
      narrow[i] = T(x[i]), wide[i] = float(narrow[i]);
    }"""
    # Every number and every tie of float8 is a bfloat16. Their neighbours show a tie that is broken too early.
    ties = (torch.arange(-(2**15), 2**15, 4, dtype=torch.int32) << 16).view(torch.float32)
    x = torch.cat(
        [ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), ties * (1 + 2**-8), ties * (1 + 2**-11)]
    )
    most = torch.finfo(dtype).max if dtype.itemsize == 1 else math.inf
    narrow, wide = torch.empty_like(x, dtype=dtype, device=device), torch.empty_like(x, device=device)
    pk.Kernel(source, "k")(x.to(device), narrow, wide, grid=len(x) // 256, block=256)
    expected = x.clamp(-most, most).to(dtype).float()
    for found in (narrow.cpu().float(), wide.cpu()):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(found.signbit()[~x.isnan()], expected.signbit()[~x.isnan()])


def test_float8_in_pairs_and_without_saturation(device):
    expected = {
        "__nv_cvt_float_to_fp8(500.f, __NV_NOSAT, __NV_E4M3)": 0x7F,
        "__nv_cvt_float_to_fp8(-1e6f, __NV_NOSAT, __NV_E5M2)": 0xFC,
        "__nv_fp8x2_e4m3(make_float2(1, -2)).__x": 0xC038,
        "float4(__nv_fp8x4_e5m2(make_float4(1, 2, 3, 1e9))).w": 57344,
        "float(__half(__nv_cvt_fp8_to_halfraw(0x7e, __NV_E4M3)))": 448,
    }
    found = evaluate(expected, device, header="#include <cuda_fp8.h>\n")
    assert found == {text: [value] for text, value in expected.items()}


def test_atomics(device):
    source = """__global__ void k(unsigned* x) {
      atomicInc(x, 9), atomicDec(x + 1, 9), atomicOr(x + 2, 1u << threadIdx.x), atomicSub(x + 3, 1u);
    }"""
    x = torch.zeros(4, dtype=torch.int32, device=device)
    pk.Kernel(source, "k")(x.view(torch.uint32), grid=1, block=12)
    assert x.tolist() == [2, 8, 0xFFF, -12]


def test_a_storage_over_4_gib_arrives_whole():
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 * 2**30:
        pytest.skip("needs a machine with 20 GiB of memory")
    x, out = torch.empty(2**32 + 8, dtype=torch.uint8), torch.zeros(1)
    x[-1] = 7
    with pk.emulate(sanitize=False):
        pk.Kernel("__global__ void k(const unsigned char* x, float* out) { *out = *x; }", "k")(
            x[-1:], out, grid=1, block=1
        )
    assert out.item() == 7
