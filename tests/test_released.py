"""Programs written against a released perfkit keep working.

fixtures/released has each released name with its parameters, and the code cells of the released notebooks. In api.json,
a colon marks a parameter that is keyword-only, and an equals sign one that has a default.
"""

import functools
import inspect
import json
from pathlib import Path

import pytest

from tools.notebooks import execute

RELEASED = Path(__file__).with_name("fixtures") / "released"
API = json.loads((RELEASED / "api.json").read_text())


@functools.cache
def imported(module, name):
    names = {}
    exec(f"from {module} import {name} as found", names)
    return names["found"]


def call_that_breaks(parameters, function):
    """The released calls with the fewest and with the most arguments must still bind, each to its old name."""
    parameters = [parameter for parameter in parameters.split(", ") if parameter.lstrip(":")[:1].isalpha()]
    positional = [parameter.strip("=") for parameter in parameters if parameter[0] != ":"]
    keywords = {parameter.strip(":="): None for parameter in parameters if parameter[0] == ":"}
    signature = inspect.signature(function)
    try:
        signature.bind(**{parameter.strip(":"): None for parameter in parameters if parameter[-1] != "="})
        bound = signature.bind(*positional, **keywords).arguments
    except TypeError as error:
        return str(error)
    return next((f"{name} has moved" for name in positional if bound.get(name) != name), None)


def test_every_released_name_is_there_and_takes_its_arguments():
    broken = {}
    for key, parameters in API.items():
        module, _, path = key.partition(":")
        name, _, member = path.partition(".")
        found = imported(module, name)
        if member:
            fields = {field for base in found.__mro__ for field in inspect.get_annotations(base)}
            broken[key] = None if hasattr(found, member) or member in fields else "it is gone"
            found = getattr(found, member, None)
        if parameters is not None and not broken.get(key):
            broken[key] = call_that_breaks(parameters, found)
    assert {key: why for key, why in broken.items() if why} == {}


def test_a_function_is_not_hidden_by_the_package_of_its_name():
    for name in ("capture", "compare", "explore", "sweep"):
        imported(f"perfkit.{name}", name)
        assert inspect.isfunction(imported("perfkit", name))


@pytest.mark.recorded
@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_released_notebook_still_runs(path):
    outputs = [output for cell in execute(path).cells for output in cell.outputs]
    assert any("image/png" in output.get("data", {}) for output in outputs)
