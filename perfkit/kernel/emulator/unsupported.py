"""Find what the emulator cannot run, and put a stop in its place.

A kernel is refused only when a thread comes to such a stop. So an overload that it does not call, or a branch that
it does not take, may hold PTX.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from perfkit.kernel.emulator.declarations import Declaration, declarators, split
from perfkit.kernel.emulator.tokens import Token, erase, levels, texts, walk

_TENSOR_CORES, _TORCH, _HOST_LIBRARIES = "tensor cores", "torch's C++ library", "CUDA's host libraries"
_NAMESPACES = {
    "wmma": _TENSOR_CORES,
    "nvcuda": _TENSOR_CORES,
    "cub": "CUB",
    "thrust": "Thrust",
    "cuda": "libcu++",
}
_NAMESPACES |= {"cute": "CuTe", "cutlass": "CUTLASS", "torch": _TORCH, "at": _TORCH, "c10": _TORCH}
# Each pattern is matched against a token and the one after it.
_NAMES = {
    r"(load_matrix_sync|store_matrix_sync|mma_sync|fill_fragment) \(": _TENSOR_CORES,
    r"(tex|surf)([123]D|Cubemap)\w* [(<]|cuda(Texture|Surface)Object_t ": "textures",
    r"(memcpy_async|__pipeline_\w+) \(": "asynchronous copies",
    r"this_cluster \(": "thread block clusters",
    r"curand(_\w+)? \(|curandState\w* ": "cuRAND",
    r"(?!cudaStream_t)(cu|cuda|cublas|cudnn|cufft|cusparse|nccl|nvtx)[A-Z]\w*( \(|_t )": _HOST_LIBRARIES,
    r"<<< ": "a kernel launch",
}
_ANY_NAME = re.compile("|".join(_NAMES))
_DEVICE = ("__device__", "__global__", "__constant__", "__shared__")


class Unsupported:
    """Edits the declarations of one translation unit, which declares the names in `declared`."""

    def __init__(self, declared: set[str]) -> None:
        self._declared = declared
        # Where no stop can stand, the compiler reports an error. This gives the thing to blame, as
        # `file:line: thing`, by that error's place or by the name that it misses.
        self.refusals: dict[str, str] = {}

    def cut_out(self, declaration: Declaration) -> None:
        """Leave a declaration in a form that compiles, where that cannot change what a kernel computes."""
        if refusal := self._unusable(declaration):
            self.refusals |= dict.fromkeys(declaration.names, refusal)
            erase(declaration.tokens)
            return
        if declaration.body is None and declaration.has("struct", "class", "union"):
            for braces in (token for token in declaration.tokens if token.text == "{"):
                for member in list(split(braces.inner)):
                    # A data member must stay, since the layout depends on it.
                    if member.is_function or member.has("{"):
                        self.cut_out(member)
        elif declaration.body and not declaration.has("constexpr", "auto"):
            self._stop_function(declaration, declaration.body)
        _stop_at_ptx(declaration.tokens)
        for refusal in self._find(declaration.tokens):
            self.refusals.setdefault(refusal.rpartition(": ")[0], refusal)

    def _unusable(self, declaration: Declaration) -> str | None:
        """Return a refusal if no code that runs here can select this declaration, so that it may go."""
        tokens, words = declaration.tokens, texts(declaration.tokens)
        if words[:2] == ["using", "namespace"]:
            missing = words[2] in _NAMESPACES.keys() - self._declared and "std" not in words
            return f"{tokens[0].place}: {_NAMESPACES[words[2]]}" if missing else None
        if "static_assert" in words:
            return next(self._find(tokens), None)
        if _is_hosts(declaration):
            for refusal in self._find(tokens[:-1]):
                if _TORCH in refusal or _HOST_LIBRARIES in refusal:
                    return refusal
        if declaration.is_function or words[0] == "template":
            # Only an argument of a missing type selects an overload or a specialization for that type.
            name = next(declarators(declaration.outline), None)
            rest = tokens[tokens.index(name) :] if name in tokens else []
            selecting = list(takewhile(lambda token: token.text not in ("{", ":", "=", "->"), rest))
            if "=" not in texts(walk(selecting)):  # a default argument needs no such type of the caller
                return next(self._find(selecting), None)
        return None

    def _stop_function(self, function: Declaration, body: Token) -> None:
        for token in walk(function.tokens[:-1]):
            if token.text == "CUtensorMap":
                return _stop(body, f"{token.place}: tensor maps (CUtensorMap)")
        if function.has(*_DEVICE):
            self._stop_block(body)
        elif found := next(self._find([body]), None):
            _stop(body, found)

    def _stop_block(self, block: Token) -> None:
        """Replace the smallest branches and loop bodies that hold something unsupported."""
        words = ["", "", *texts(block.inner)]
        for token, keyword, previous in zip(block.inner, words, words[1:], strict=False):
            if token.text == "{" and (previous == "else" or keyword in ("if", "constexpr", "for", "while")):
                self._stop_block(token)
        if found := next(self._find([block]), None):
            _stop(block, found)

    def _find(self, tokens: Sequence[Token]) -> Iterator[str]:
        """Yield a refusal, as `file:line: thing`, for each use of something unsupported."""
        flat = list(walk(tokens))
        words = ["", *texts(flat), "", ""]
        for token, previous, following, member in zip(flat, words, words[2:], words[3:], strict=False):
            word, pair = token.text, f"{token.text} {following}"
            if word in _NAMESPACES and following == "::":
                if member != "std" and not {word, member} <= self._declared:
                    yield f"{token.place}: {_NAMESPACES[word]} ({word}::{member})"
            elif _ANY_NAME.match(pair) and word not in self._declared and previous not in (".", "->"):
                thing = next(thing for pattern, thing in _NAMES.items() if re.match(pattern, pair))
                yield f"{token.place}: {thing} ({word})"


def _is_hosts(declaration: Declaration) -> bool:
    """Return whether this is a function or a variable that nvcc keeps from device code."""
    if not declaration.outline or declaration.has(*_DEVICE, "constexpr", "using", "typedef", "namespace"):
        return False
    return declaration.is_function or not declaration.has("const", "{")


def _stop(block: Token, refusal: str) -> None:
    erase(block.inner)
    block.inner[-1].text = f"{_call(refusal)}; }}"


def _stop_at_ptx(tokens: Sequence[Token]) -> None:
    for level in levels(tokens):
        for start, token in enumerate(level):
            if token.text in ("asm", "__asm", "__asm__") and "(" in (
                words := texts(level[start : start + 4])
            ):
                statement = level[start : start + words.index("(") + 1]
                if texts(statement[-1].inner[:2]) not in (['""', ":"], ['""', "::"], ['""', ")"]):
                    refusal = _call(f"{token.place}: inline PTX")
                else:  # it holds no instruction, and only restrains the compiler
                    refusal = "void()"
                erase(statement)
                token.text = refusal


def _call(refusal: str) -> str:
    return f"::emulator::refuse({json.dumps(refusal, ensure_ascii=False)})"
