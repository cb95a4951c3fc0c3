"""CUDA as people write it, compiled for a GPU. Compiling needs none, and test_idioms.py launches the same kinds."""

import importlib.util
import os
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import perfkit as pk
from perfkit.fingerprint import code_hash
from perfkit.kernel import compilers
from perfkit.kernel.signature import kernel_names

HAS_NVRTC = torch.version.cuda and importlib.util.find_spec("cupy")
NVRTC = pytest.mark.skipif(not HAS_NVRTC, reason="needs CuPy's NVRTC")
NVCC = pytest.mark.skipif(not (HAS_NVRTC and compilers.nvcc.path()), reason="needs nvcc")
EXP = "template <typename T> __global__ void k(T* x) { x[threadIdx.x] = expf(x[threadIdx.x]) / float(x[0]); }"
WITH_MAIN = (
    "#include <vector>\n__global__ void k(float* x) { x[0] = 1; }\nint main() { k<<<1, 1>>>(nullptr); }"
)
CROWDED = """
__global__ void __launch_bounds__(1024, 2) k(volatile float* x) {
  __shared__ volatile float tile[100];
  float held[64];
  for (int i = 0; i < 64; i++) held[i] = x[i];
  tile[threadIdx.x] = 1;
  for (int i = 0; i < 64; i++) x[i] = held[63 - i];
}"""


@pytest.fixture
def no_nvcc(monkeypatch):
    monkeypatch.setattr(compilers.nvcc, "path", lambda: None)
    compilers.compile_cubin.cache_clear()


@NVRTC
@pytest.mark.slow
def test_a_kernel_shows_its_code_and_options_change_it():
    exact, fast = (
        pk.Kernel(EXP, "k", options).compile({"T": torch.float32}) for options in ([], ["--use_fast_math"])
    )
    assert ("div.rn.f32" in exact.ptx, "div.rn.f32" in fast.ptx) == (True, False)
    assert "MUFU.EX2" in fast.sass
    assert 'File "k.cu", line 1' in fast.sass.replace(f"{os.getcwd()}/", "")
    assert re.match(r"k<float> uses \d+ registers, and spills nothing", repr(fast))


@pytest.mark.slow
@pytest.mark.parametrize(
    "host", [pytest.param("", marks=NVRTC), pytest.param("#include <vector>", marks=NVCC)]
)
def test_registers_and_spills_are_those_of_the_kernel_that_was_asked_for(host):
    source = f"{host}\n__global__ void before(int* x) {{ *x = 1; }}{CROWDED}"
    crowded, plain = (pk.Kernel(source, name).compile(arch=80) for name in ("k", "before"))
    assert crowded.compiler.startswith("nvcc" if host else "NVRTC")
    assert (crowded.registers, crowded.resources.static_shared_bytes) == (32, 400)
    assert min(crowded.spill_bytes, crowded.resources.local_bytes) >= 4 * (64 - 32)
    assert (plain.spill_bytes, plain.resources.static_shared_bytes) == (0, 0)
    assert ("STL" in crowded.sass, "STL" in plain.sass) == (True, False)


@NVRTC
@pytest.mark.slow
def test_with_no_defines_it_shows_the_last_launch(device):
    kernel = pk.Kernel(EXP, "k")
    with pytest.raises(TypeError, match="needs its template parameter T"):
        kernel.compile()
    for dtype, instance in [
        (torch.float32, "k<float>"),
        (torch.float64, "k<double>"),
        (torch.float32, "k<float>"),
    ]:
        kernel(torch.ones(1, dtype=dtype, device=device), grid=1, block=1)
        assert kernel.compile().instance == instance


@NVRTC
@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "#include <math.h>\n__global__ void k(float* x) { assert(x); x[0] = M_PI * FLT_MIN; }",
        "#include <cuda.h>\n__global__ void k(const __grid_constant__ CUtensorMap map, const void** x) { *x = &map; }",
        '__global__ void k(float*) { asm volatile("wgmma.fence.sync.aligned;"); }',
        "#include <cuda_fp8.h>\n__global__ void k(__nv_fp8_e4m3* x) { x[0] = __nv_fp8_e4m3(1.f); }",
        "#include <mma.h>\n__global__ void k() { using nvcuda::wmma::mma_sync; }",
        "#include <cub/cub.cuh>\n__global__ void k() { __shared__ cub::BlockReduce<float, 32>::TempStorage s; }",
    ],
    ids=["C library", "tensor map", "wgmma", "float8", "mma.h", "CUB"],
)
def test_device_code_needs_no_nvcc(source, no_nvcc):
    assert pk.Kernel(source, "k").compile(arch=90).target == "sm_90a"


@NVRTC
def test_a_missing_nvcc_names_the_command_that_installs_it(no_nvcc):
    with pytest.raises(pk.CompileError, match=r"(?s)^k\.cu:1: .*vector.*(pip|conda) install .*nvcc"):
        pk.Kernel(WITH_MAIN, "k").compile()
    with pytest.raises(pk.CompileError) as typo:
        pk.Kernel("__global__ void k(float* x) { x[0] = missing; }", "k").compile()
    assert "nvcc" not in str(typo.value)


@NVCC
@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "first_line"),
    [
        (WITH_MAIN.replace("= 1", "= missing"), 'mine.cu:2: error: identifier "missing" is undefined'),
        (
            "__global__ void k() { int unused; }\nint a = b;\nint c = d;",
            'mine.cu:2: error: identifier "b" is undefined',
        ),
        (
            '\n#include "absent.h"\n__global__ void k() {}',
            "mine.cu:2:10: fatal error: absent.h: No such file",
        ),
        ("\n__global__ void k(int* x) {\n  *x = 1;", "mine.cu:2: error: this bracket is never closed"),
        ('#include "broken.cuh"\n__global__ void k() {}', "broken.cuh:2: error: "),
        (
            "struct P {};\n__global__ void k(P* x) {\n  pk::warp_sum(*x);\n}",
            "mine.cu:3: error: this line leads to",
        ),
    ],
)
def test_an_error_opens_with_the_users_first_mistake(source, first_line, tmp_path):
    (tmp_path / "broken.cuh").write_text("\nunknown_t value;\n")
    (path := tmp_path / "mine.cu").write_text(source)
    with pytest.raises(pk.CompileError) as error:
        pk.Kernel(path, "k").compile()
    assert str(error.value).startswith(f"{tmp_path}/{first_line}")


@NVRTC
@pytest.mark.slow
def test_another_process_takes_the_cubin_from_the_cache_until_a_header_is_edited(tmp_path):
    code = "import perfkit as pk; print(pk.Kernel('k.cu', 'k', '-I headers').compile().resources.static_shared_bytes)"
    (tmp_path / "k.cu").write_text(
        "#include <size.h>\n__global__ void k(int i) { __shared__ volatile char s[N]; s[i] = 1; }"
    )
    (tmp_path / "headers").mkdir()
    variables = os.environ | {"PERFKIT_CACHE": str(tmp_path / "cache")}
    for size, cubins in [(16, 1), (16, 1), (32, 2)]:
        (tmp_path / "headers/size.h").write_text(f"#define N {size}")
        assert (
            subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=variables)
            == b"%d\n" % size
        )
        assert len(list(tmp_path.glob("cache/cubins/*"))) == cubins


@pytest.mark.parametrize(
    "options",
    [
        ["-I.", "-DN=2", "-Xptxas=-O2", "--use_fast_math"],
        [
            "-I",
            ".",
            "-D",
            "N=2",
            "-Xptxas",
            "-O2",
            "--use_fast_math",
            "-gencode",
            "arch=compute_80,code=sm_80",
        ],
        ["--include-path=.", "-D N=2", "-Xptxas -O2", "-arch=sm_90a", "--use_fast_math"],
        "-I '.' --define-macro N=2 -Xptxas -O2 --use_fast_math",
    ],
)
def test_options_are_read_as_nvcc_reads_them(options):
    assert pk.Kernel(EXP, "k", options).options == (
        f"-I{os.getcwd()}",
        "-DN=2",
        "-Xptxas=-O2",
        "--use_fast_math",
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [(["fast"], 'starts with "-"'), (["-I"], "needs a value"), (["-Inowhere"], "does not exist")],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        pk.Kernel(EXP, "k", options)


def test_options_count_as_code_but_a_folders_path_does_not(tmp_path):
    plain, moved, fast = (
        code_hash(pk.Kernel(EXP, "k", more)) for more in ([], [f"-I{tmp_path}"], ["--use_fast_math"])
    )
    assert plain == moved != fast


HEADS = st.sampled_from(
    [
        "__global__ void {}(int a)",
        'extern "C" __global__ void __launch_bounds__((4 * 32), 2) {}(float (*rows)[4])',
        "template <int N = (2 > 1), typename P = Pair<int, int>>\n__global__ std::enable_if_t<(N > 0)> {}(P p)",
        "static void __global__ __cluster_dims__(2, 1, 1)\n{}(void)",
    ]
)
NOISE = st.sampled_from(
    [
        "",
        "// __global__ void old() {\n",
        'auto s = "}//";',
        "char c = '{';",
        "#define OPEN {\n",
        "__global__ void later();",
    ]
)


@given(st.lists(st.tuples(NOISE, st.sampled_from(["", "a", "a::b"]), HEADS), max_size=4))
def test_every_kernel_is_found_with_its_namespace(parts):
    text = "".join(
        f"{noise}\nnamespace {space} {{ {head.format(f'k{n}')} {{ if (1) {{}} }} }}\n"
        for n, (noise, space, head) in enumerate(parts)
    )
    assert kernel_names(text) == [
        f"{space}::k{n}".removeprefix("::") for n, (_, space, _) in enumerate(parts)
    ]


def test_a_name_in_two_namespaces_is_not_guessed():
    with pytest.raises(ValueError, match="Choose one: a::k, b::k"):
        pk.Kernel("namespace a { __global__ void k() {} }\nnamespace b { __global__ void k() {} }", "k")
