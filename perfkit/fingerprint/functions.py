"""Read one Python function: its code in a form to hash, the objects that it names, and those that it changes."""

import ast
import dis
import functools
import linecache
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

_MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear"}
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def bytecode(code: types.CodeType) -> tuple[Any, ...]:
    """Return what really runs, without file names and line numbers. It differs between versions of Python."""

    def plain(constant: Any) -> Any:
        if isinstance(constant, types.CodeType):
            return bytecode(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant

    return code.co_code, code.co_names, [plain(constant) for constant in code.co_consts]


def syntax(code: types.CodeType) -> str | None:
    """Return the function's syntax tree as text, which is the same in any Python, or None if it has no source."""
    return _syntax(code, id(code))  # equal code objects may come from definitions with other defaults


@functools.lru_cache(maxsize=4096)
def _syntax(code: types.CodeType, identity: int) -> str | None:
    linecache.checkcache(code.co_filename)
    definitions = _definitions("".join(linecache.getlines(code.co_filename)))
    if not (candidates := definitions.get((code.co_name, code.co_firstlineno))):
        return None

    def instructions_inside(node: _Definition) -> int:
        body = node.body if isinstance(node, ast.Lambda) else node
        start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
        return sum(start <= (line or 0, column or 0) < end for line, _, column, _ in code.co_positions())

    # Several lambdas may share a line. Of nested ones, the inner comes later.
    return _dump(max(reversed(candidates), key=instructions_inside))


@functools.lru_cache(maxsize=256)
def _definitions(source: str) -> dict[tuple[str, int], list[_Definition]]:
    """Index the functions in `source` by name and first line, as a code object gives them."""
    found: dict[tuple[str, int], list[_Definition]] = {}
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file is being edited
        return found
    for node in ast.walk(tree):
        if isinstance(node, _Definition):
            first_line = min(part.lineno for part in [node, *getattr(node, "decorator_list", ())])
            found.setdefault((getattr(node, "name", "<lambda>"), first_line), []).append(node)
    return found


def _dump(node: Any) -> str:
    """As `ast.dump`, but without docstrings, or the empty fields that each new Python adds."""
    if isinstance(node, list):
        return f"[{','.join(_dump(item) for item in node if not _has_no_effect(item))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = (f"{name}={_dump(value)}" for name, value in ast.iter_fields(node) if value not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"


def _has_no_effect(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


@functools.lru_cache(maxsize=4096)
def names(code: types.CodeType) -> frozenset[str]:
    """Return every global and attribute that the code names."""
    return frozenset(name for part in _with_nested(code) for name in part.co_names)


def variables(function: types.FunctionType) -> dict[str, Any]:
    """Return the globals that the function reads, and the variables of its closure, with their values now."""
    read = {path[0] for path, _ in _accesses(function.__code__)} & names(function.__code__)
    found = {name: function.__globals__[name] for name in sorted(read) if name in function.__globals__}
    return found | closure(function)


def closure(function: types.FunctionType) -> dict[str, Any]:
    return {name: cell.cell_contents for name, cell in _cells(function).items()}


def slot(function: types.FunctionType, name: str) -> tuple[int, Any]:
    """Identifies a variable among all functions that share it."""
    return id(_cells(function).get(name, function.__globals__)), name


def changed_state(function: types.FunctionType, instance: Any = None) -> Iterator[tuple[int, Any]]:
    """What the function writes to, such as a cache or a counter, as the id of an owner and a key in it.

    The key is None for the whole of a container. `instance` is a method's `self`.
    """
    known = variables(function) | ({} if instance is None else {"self": instance})
    for (name, *attributes), write in _accesses(function.__code__):
        if write is None or name not in known:
            continue
        if write == "assign" and not attributes:
            yield slot(function, name)
            continue
        key = attributes.pop() if write == "assign" else None
        owner = functools.reduce(_member, attributes, known[name])
        if isinstance(owner, list | set | deque):
            yield id(owner), None
        elif key is not None or isinstance(owner, dict):
            yield id(owner), key


def _member(owner: Any, key: str) -> Any:
    return owner.get(key) if isinstance(owner, dict) else getattr(owner, "__dict__", {}).get(key)


@functools.lru_cache(maxsize=4096)
def _accesses(code: types.CodeType) -> list[tuple[tuple[str, ...], str | None]]:
    """Paths such as `stats["calls"]` or `self.cache`, each with "assign", "mutate" or None for a read.

    The instructions of one such expression all start at the same place in the source.
    """
    found: list[tuple[tuple[str, ...], str | None]] = []
    for part in _with_nested(code):
        paths: dict[tuple[Any, Any], tuple[str, ...]] = {}
        keyed = set()
        steps = list(dis.get_instructions(part))
        for place, step in enumerate(steps):
            start = (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)
            path, kind = paths.get(start), step.opname
            if kind in ("STORE_GLOBAL", "STORE_DEREF"):
                found.append(((step.argval,), "assign"))
            elif kind.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME", "LOAD_FAST")):
                paths[start] = (step.argval,)
                found.append((paths[start], None))
            elif path is None:
                continue
            elif kind == "STORE_ATTR":
                is_read_first = path[1:][-1:] == (step.argval,)  # as by +=
                found.append((path if is_read_first else (*path, step.argval), "assign"))
            elif kind in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _MUTATORS:
                found.append((path, "mutate"))
            elif kind in ("LOAD_ATTR", "LOAD_METHOD"):
                paths[start] = (*path, step.argval)
            elif steps[place - 1].opname == "LOAD_CONST" and isinstance(key := steps[place - 1].argval, str):
                paths[start] = (*path, key)
                keyed.add(start)
            if kind == "STORE_SUBSCR" and start in paths:
                found.append((paths[start], "assign" if start in keyed else "mutate"))
    return found


def _cells(function: types.FunctionType) -> dict[str, types.CellType]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if cell != types.CellType()}


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
