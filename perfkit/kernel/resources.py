"""The registers, shared memory and local memory that a compiled kernel uses, read from its cubin.

ptxas can log the same figures, but only when it runs, and NVRTC may answer from a cache.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

_REGISTERS, _STACK_BYTES = 0x2F, 0x12  # attributes in .nv.info: EIATTR_REGCOUNT and EIATTR_MIN_STACK_SIZE
_SIZED = 4  # the format of an attribute whose header gives the length of its value
_SYSTEM_SHARED_BYTES = 1024  # from sm_90 on, CUDA's own share is counted in a kernel's section


@dataclass(frozen=True)
class Resources:
    registers: int  # of each thread
    static_shared_bytes: int  # of each block
    local_bytes: int  # of each thread: spilled registers, and arrays that could not be kept in registers


def read_resources(cubin: bytes, symbol: str, arch: int) -> Resources:
    """Return the resources of the kernel whose mangled name is `symbol`. A cubin is a 64-bit ELF file."""
    sections = _sections(cubin)
    symbols, names, info = (cubin[sections[name]] for name in (".symtab", ".strtab", ".nv.info"))
    index = [_string(names, at) for (at,) in struct.iter_unpack("<I20x", symbols)].index(symbol)
    values = {attribute: value for attribute, owner, value in _attributes(info) if owner == index}
    shared = sections.get(f".nv.shared.{symbol}", slice(0, 0))
    shared_bytes = shared.stop - shared.start - (_SYSTEM_SHARED_BYTES if arch >= 90 else 0)
    return Resources(values[_REGISTERS], max(0, shared_bytes), values.get(_STACK_BYTES, 0))


def _sections(cubin: bytes) -> dict[str, slice]:
    start, stride, count, names = struct.unpack_from("<Q10x3H", cubin, 0x28)
    headers = [struct.unpack_from("<I20x2Q", cubin, start + n * stride) for n in range(count)]
    return {_string(cubin, headers[names][1] + name): slice(at, at + size) for name, at, size in headers}


def _attributes(info: bytes) -> Iterator[tuple[int, ...]]:
    """Yield the attributes that give a number for a symbol, as (attribute, the symbol's index, the number)."""
    at = 0
    while at < len(info):
        form, attribute, length = struct.unpack_from("<BBH", info, at)
        if form == _SIZED and length == 8:
            yield attribute, *struct.unpack_from("<2I", info, at + 4)
        at += 4 + (length if form == _SIZED else 0)


def _string(table: bytes, at: int) -> str:
    return table[at : table.index(0, at)].decode()
