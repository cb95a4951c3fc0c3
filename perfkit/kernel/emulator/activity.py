"""What a launch under `watch` did: its races, bad accesses and memory traffic. watch.cpp writes it as JSON."""

from typing import Literal

from pydantic import BaseModel

SECTOR_BYTES = 32  # the least that a GPU fetches from memory


class Touch(BaseModel, frozen=True):
    """One thread's access to memory, or its arrival at a barrier."""

    block: int
    thread: int
    line: int  # 0 if unknown
    write: bool
    atomic: bool = False


class Event(BaseModel, frozen=True):
    kind: Literal[
        "out of range",
        "race",
        "two barriers",
        "skipped barrier",
        "endless",
        "wild access",
        "unset",
        "absent lane",
    ]
    array: int  # an index into `Activity.arrays`, or -1
    offset: int  # in bytes; for a skipped barrier, the threads that came to it
    by: Touch
    other: Touch | None


class Array(BaseModel, frozen=True):
    """A tensor, or shared memory. Atomics are counted apart from all other accesses."""

    name: str  # only static shared memory has one
    shared: bool
    bytes: int
    item_bytes: int
    read_bytes: int
    written_bytes: int
    wide_bytes: int  # moved by vectorized accesses, 16 bytes at a time
    unwritten_bytes: int
    atomics: int
    most_by_thread: int  # accesses
    most_by_block: int
    sectors: int  # summed over the warps' accesses, in the first iterations of each loop
    fewest_sectors: int  # that the same bytes could have been in
    worst_offsets: list[int]  # of the lanes in the access that wasted most sectors
    worst_line: int


class Activity(BaseModel, frozen=True):
    fault: Event | None  # which ended the launch
    doubts: list[Event]  # reads of undefined values, which do no harm unless they are used
    arrays: list[Array]  # those that are not shared are the tensors, in the order of the arguments
    barriers: int  # the most that a block passed
    warp_waits: int  # the most shuffles and warp barriers that a thread joined
    kernel: str = ""  # its name, which the launcher adds
