"""What a launch on a GPU asks of the driver. A stand-in for the driver takes notes, so no GPU is needed."""

import contextlib
import ctypes
import struct
import threading
from types import SimpleNamespace

import pytest
import torch

import perfkit as pk
from perfkit.kernel import Target, Varying, bind, cuda, launch, noting_launches
from perfkit.plumbing import torch_internals

pytest.importorskip("cupy", reason="the kernels are compiled with NVRTC")

SOURCE = """
struct Triple { int a, b, c; };
__constant__ float table[4];
__global__ void k(char a, const float* x, Triple b, const float* absent, double c, float* out) { *out = table[0]; }
"""
CODES = ("b", "P", "12s", "P", "d", "P")
TRIPLE = struct.pack("3i", 1, 2, 3)
X, OUT = torch.ones(2, 4)


class Driver(threading.local):
    """Two GPUs, and the state that CUDA keeps for each thread. The kernels are on GPU 0."""

    CUDADriverError = RuntimeError
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    context, stream = None, 0

    def __init__(self, seen):
        self.seen = seen

    def funcSetAttribute(self, function, attribute, value):
        self.seen.shared_bytes = value

    def launchKernel(self, function, *args):
        *configuration, stream, pointers, _ = args
        self.seen.before_reading()
        if self.context != 0 or configuration[6] > self.seen.shared_bytes or self.seen.broken:
            raise RuntimeError("CUDA_ERROR_INVALID_VALUE")
        addresses = (ctypes.c_void_p * len(CODES)).from_address(pointers)
        values = [
            struct.unpack(code, ctypes.string_at(address, struct.calcsize(code)))[0]
            for code, address in zip(CODES, addresses, strict=True)
        ]
        self.seen.launches.append((tuple(configuration), stream, values))


@pytest.fixture
def driver(monkeypatch):
    seen = SimpleNamespace(launches=[], copies=[], shared_bytes=0, broken=False, before_reading=lambda: None)
    driver = Driver(seen)
    module = SimpleNamespace(load=len, get_function=lambda name: SimpleNamespace(ptr=1), get_global_var=len)
    runtime = SimpleNamespace(
        setDevice=lambda index: setattr(driver, "context", index),
        memcpyAsync=lambda to, source, count, kind, stream: seen.copies.append((source, count)),
        memcpyDefault=4,
    )
    stand_in = SimpleNamespace(driver=driver, runtime=runtime, Module=lambda: module)
    monkeypatch.setattr(cuda, "cupy_cuda", lambda: stand_in)
    monkeypatch.setattr(torch_internals, "current_gpu", lambda: driver.context or 0)
    monkeypatch.setattr(torch_internals, "current_raw_stream", lambda index: driver.stream)
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(pk.Kernel, "_device_of", lambda self, args: torch.device("cuda", 0))
    monkeypatch.setattr(launch, "target", lambda device: Target(90, 132))
    return driver


@pytest.fixture(params=["called", "bound"])
def run(request, driver):
    """A function of two tensors that launches the kernel."""
    kernel, options = pk.Kernel(SOURCE, "k"), {"grid": (2, 3), "block": 32, "shared_bytes": 60_000}
    if request.param == "bound":
        return bind(kernel, -7, X, TRIPLE, None, 0.1, OUT, **options)
    return lambda x, out: kernel(-7, x, TRIPLE, None, 0.1, out, **options)


def expected(x, out, stream=0):
    return (2, 3, 1, 32, 1, 1, 60_000), stream, [-7, x.data_ptr(), TRIPLE, 0, 0.1, out.data_ptr()]


def test_each_launch_has_its_own_tensors_and_the_current_stream(driver, run):
    run(X, OUT)
    driver.stream = 5
    with noting_launches() as noted:
        run(OUT, X)
    assert driver.seen.launches == [expected(X, OUT), expected(OUT, X, stream=5)]
    assert [(one.grid, one.dynamic_shared_bytes) for one in noted] == [((2, 3, 1), 60_000)]


def test_another_gpu_stays_current(driver, run):
    run(X, OUT)
    driver.context = 1
    run(X, OUT)
    assert (len(driver.seen.launches), driver.context) == (2, 1)


def test_a_context_that_was_lost_is_set_again(driver, run):
    run(X, OUT)
    driver.context = None
    run(X, OUT)
    assert len(driver.seen.launches) == 2


def test_a_new_thread_that_launches_meanwhile_does_not_change_the_arguments(driver, run):
    def interrupt():
        driver.seen.before_reading = lambda: None
        thread = threading.Thread(target=run, args=(OUT, X))
        thread.start()
        thread.join()

    run(X, OUT)
    driver.seen.before_reading = interrupt
    run(X, OUT)
    assert driver.seen.launches[1:] == [expected(OUT, X), expected(X, OUT)]


def test_a_refused_launch_is_described(driver, run):
    run(X, OUT)
    driver.seen.broken = True
    with pytest.raises(
        pk.KernelError, match=r"grid \(2, 3, 1\), block \(32, 1, 1\) and 60000 bytes.*INVALID"
    ):
        run(X, OUT)


def test_constants_are_copied_at_each_launch(driver):
    kernel = pk.Kernel(SOURCE, "k")
    for table in (X, OUT):
        kernel(-7, X, TRIPLE, None, 0.1, OUT, grid=1, block=1, constants={"table": table})
    assert driver.seen.copies == [(X.data_ptr(), 16), (OUT.data_ptr(), 16)]
    assert [values for _, _, values in driver.seen.launches] == [expected(X, OUT)[2]] * 2


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (0, 300, OverflowError, "300 does not fit `char a`"),
        (0, 1.0, TypeError, "takes an integer"),
        (1, X.half(), TypeError, "not a torch.float16 tensor"),
        (2, TRIPLE[:8], pk.CompileError, "8 bytes were passed"),
        (3, 0, TypeError, "not int 0"),
    ],
)
def test_a_call_that_follows_a_right_one_is_still_checked(driver, position, value, error, message):
    kernel, args = pk.Kernel(SOURCE, "k"), [-7, X, TRIPLE, None, 0.1, OUT]
    kernel(*args, grid=1, block=1)
    with pytest.raises(TypeError, match="integers"):
        kernel(*args, grid=(1.0,), block=1)
    kernel(*args, grid=0, block=1)
    args[position] = value
    with pytest.raises(error, match=message):
        kernel(*args, grid=1, block=1)
    assert len(driver.seen.launches) == 1


def test_a_call_runs_the_code_for_its_own_dtype_and_defines(driver):
    source = SOURCE.replace("__global__", "template <class T, int N> __global__")
    kernel = pk.Kernel(source.replace("const float* x", "T* x"), "k")
    calls = [(X, 1), (X.int(), 1), (X, 1), (X, 2), (X, 1)]
    with noting_launches() as noted:
        for x, n in calls:
            kernel(-7, x, TRIPLE, None, 0.1, OUT, grid=1, block=1, defines={"N": n})
    instances = ["float, 1", "int, 1", "float, 1", "float, 2", "float, 1"]
    assert [one.instance for one in noted] == [f"k<{instance}>" for instance in instances]


def test_calls_and_bound_launches_notice_an_edit(driver, tmp_path):
    path, args = tmp_path / "k.cu", (-7, X, TRIPLE, None, 0.1, OUT)
    path.write_text(SOURCE)
    kernel = pk.Kernel(path, "k")
    bound = bind(kernel, *args, grid=1, block=1)
    kernel(*args, grid=1, block=1)
    path.write_text(SOURCE.replace("double c", "double c, int more"))
    for run in (lambda: kernel(*args, grid=1, block=1), lambda: bound(X, OUT)):
        with pytest.raises(TypeError, match="takes 7 arguments"):
            run()


def test_a_varying_number_is_given_at_each_launch(driver):
    bound = bind(pk.Kernel(SOURCE, "k"), -7, X, TRIPLE, None, Varying(), OUT, grid=1, block=1)
    for number in (0.1, 5):
        bound(X, OUT, numbers=[number])
    head = [-7, X.data_ptr(), TRIPLE, 0]
    assert [values for _, _, values in driver.seen.launches] == [[*head, c, OUT.data_ptr()] for c in (0.1, 5)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo")
def test_a_launch_inside_a_compiled_function_is_made_each_time(driver, run):
    def step(x, out):
        run(x, out)
        return out + 1

    torch.compiler.reset()
    compiled = torch.compile(step, backend="eager")
    for x, out in [(X, OUT), (OUT, X), (X, OUT)]:
        compiled(x, out)
    assert driver.seen.launches == [expected(X, OUT), expected(OUT, X), expected(X, OUT)]
