"""Write headers that stand in for those of CUDA and torch, which a plain C++ compiler lacks or cannot read.

Any other header must exist, since its macros and overloads may decide what a kernel computes.
"""

import re
from collections.abc import Sequence
from pathlib import Path

_HERE = Path(__file__).parent
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"])([^">\n]+)[">]', re.MULTILINE)
_LIBRARY_HEADER = re.compile(
    r"""(torch|ATen|c10|THC|pybind11|cuda|cub|thrust|cute|cutlass|cooperative_groups|crt|nvtx3)/[\w/-]+(\.\w+)?
    | ( cuda(_(runtime(_api)?|device_runtime_api|profiler_api|fp16|bf16|fp8|fp6|fp4|pipeline\w*|awbarrier\w*))?
      | cudaTypedefs | cuComplex | cublas(_v2|_api|Lt|Xt)? | cudnn(_frontend)? | cufft(Xt)? | cusparse(_v2)?
      | cusolverDn | curand(_kernel)? | nccl | mpi | nvml | nvrtc | nvToolsExt | mma | cooperative_groups | Python
      | device_(launch_parameters|functions|atomic_functions) | (vector|driver|builtin|library)_types
      | (vector|math)_functions | math_constants | sm_\d+_\w+ )\.h(pp)?""",
    re.VERBOSE,
)
_CONTENTS = {
    r"cooperative_groups.*": f'#include "{_HERE}/cooperative_groups.h"',
    r"cuda_fp8\.h": f'#include "{_HERE}/float8.h"',
    r"cuda/std/(\w+)": r"#if __has_include(<\1>)\n#include <\1>\n#endif\nnamespace cuda { namespace std = ::std; }",
    r"(torch|ATen|c10)/.*": f'#include "{_HERE}/torch_macros.h"',
}


def write(unit: str, folder: Path, include_folders: Sequence[Path], into: Path) -> None:
    """Write a stand-in for each library header that the unit includes, itself or through its own headers."""
    seen: set[Path] = set()
    pending = [(unit, folder)]
    while pending:
        text, here = pending.pop()
        for quote, name in _INCLUDE.findall(text):
            beside = [here, folder] if quote == '"' else []
            path = _first_file(name, [*beside, *include_folders])
            if _LIBRARY_HEADER.fullmatch(name) and not (path and _is_users(path, name, beside)):
                (into / name).parent.mkdir(parents=True, exist_ok=True)
                (into / name).write_text(_contents(name))
            elif path and path not in seen:
                seen.add(path)
                pending.append((path.read_text(errors="replace"), path.parent))


def _first_file(name: str, folders: Sequence[Path]) -> Path | None:
    return next(((folder / name).resolve() for folder in folders if (folder / name).is_file()), None)


def _is_users(path: Path, name: str, beside: Sequence[Path]) -> bool:
    """Return whether a header is the user's own, though it is named like a library's, as "cuda/utils.h" is."""
    root = path.parents[name.count("/")]
    return path == _first_file(name, beside) or (
        name.startswith("cuda/") and not (root / "cuda/std").is_dir()
    )


def _contents(name: str) -> str:
    for pattern, contents in _CONTENTS.items():
        if match := re.fullmatch(pattern, name):
            return match.expand(contents) + "\n"
    return "\n"
