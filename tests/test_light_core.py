"""Timing a function loads only what that needs. benchmarks/import_time.py shows how long it takes."""

import inspect
import subprocess
import sys

import pytest

import perfkit as pk

CORE_PACKAGES = {"_released", "device", "kernel", "plumbing", "timing"}
# torch loads some of these itself, depending on its build.
CORE_LIBRARIES = {"numpy", "platformdirs", "pynvml", "tqdm"}
CORE_LIBRARIES |= {"annotated_types", "pydantic", "pydantic_core", "typing_extensions", "typing_inspection"}


def printed_by(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True).split()


def test_import_alone_loads_not_even_torch():
    assert printed_by("import sys, perfkit; print('torch' in sys.modules)") == ["False"]


@pytest.mark.slow
def test_measure_loads_only_the_core():
    loaded = printed_by(
        "import sys, torch\n"
        "before = set(sys.modules)\n"
        "import perfkit as pk\n"
        "pk.measure(lambda: None, device='cpu', budget_s=0.001).device_us\n"
        "print(*set(sys.modules) - before)"
    )
    assert {name.split(".")[1] for name in loaded if name.startswith("perfkit.")} == CORE_PACKAGES
    libraries = {name.split(".")[0] for name in loaded if not name.startswith("_")} - sys.stdlib_module_names
    assert libraries - {"perfkit", "torch"} <= CORE_LIBRARIES


def test_every_public_name_loads_on_first_use():
    assert set(pk.__all__) <= set(dir(pk))
    for name in pk.__all__:
        assert not inspect.ismodule(getattr(pk, name))
        assert getattr(pk, name).__name__ == name


def test_a_package_is_an_attribute_and_a_misspelled_name_is_not():
    assert pk.timing.measure is pk.measure
    with pytest.raises(AttributeError, match="no attribute 'mesure'"):
        _ = pk.mesure
