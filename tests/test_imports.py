"""The package's parts are in an order, and none imports from a part above its own."""

import ast
from pathlib import Path

import perfkit

PACKAGE = Path(perfkit.__file__).parent
ORDER = [
    {"__init__", "__main__", "cli"},
    {"ops", "learn"},
    {"explore"},
    {"report"},
    {"models"},
    {"sweep", "compare", "capture"},
    {"op", "cases", "results", "shipped", "fingerprint"},
    {"timing", "checking"},
    {"kernel"},
    {"device", "display", "progress", "torch_internals"},
]
LEVELS = {part: level for level, parts in enumerate(ORDER) for part in parts}


def imports(node):
    """Each part of perfkit that is imported under `node`."""
    for each in ast.walk(node):
        if isinstance(each, ast.Import | ast.ImportFrom):
            prefix = f"{each.module}." if isinstance(each, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}".split(".") for alias in each.names]
            yield from (name[1] for name in names if name[0] == "perfkit" and name[1:])


def test_imports_point_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE).with_suffix("").parts
        # A notebook's story is an investigation, wherever it is kept.
        own = "ops" if any(part.endswith("_story") for part in parts) else parts[0]
        assert own in LEVELS, f"Give {own} a place in ORDER."
        for statement in ast.parse(path.read_text(encoding="utf-8")).body:
            # `results.plot()` and its like import `report` when they are called, or only for a type.
            deferred = not isinstance(statement, ast.Import | ast.ImportFrom)
            upward += [
                f"{'/'.join(parts)} imports {part}"
                for part in imports(statement)
                if LEVELS.get(part, 0) < LEVELS[own] and not (deferred and part == "report")
            ]
    assert not upward
