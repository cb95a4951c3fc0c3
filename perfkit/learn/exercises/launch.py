"""One launch of a learner's kernel in the emulator, with its arguments by name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from perfkit.kernel.emulator.activity import Activity, Array, Touch
from perfkit.plumbing.words import plural


@dataclass(frozen=True)
class Launch:
    args: dict[str, Any]  # by the kernel's names for them
    grid: Sequence[int]
    block: int
    zeroed: Sequence[str] = ()  # the outputs that all blocks add to. The others start as NaN.

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: arg for name, arg in self.args.items() if isinstance(arg, Tensor)}

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    def __str__(self) -> str:
        shapes = [f"{name} {list(tensor.shape)}" for name, tensor in self.tensors.items()]
        numbers = [f"{name} = {arg:g}" for name, arg in self.args.items() if name not in self.tensors]
        blocks = " × ".join([*map(str, self.grid[:-1]), plural(self.grid[-1], "block")])
        return f"Launched as {blocks} of {self.block} threads, with {', '.join(shapes + numbers)}."

    def starts_at_zero(self, array: Array) -> bool:
        return not array.shared and array.name in self.zeroed

    def thread(self, touch: Touch) -> str:
        place = np.unravel_index(touch.block, self.grid, order="F")
        block = place[0] if len(place) == 1 else f"({', '.join(map(str, place))})"
        return f"thread {touch.thread} of block {block}"

    def named_arrays(self, activity: Activity) -> list[Array]:
        """Return the activity's arrays, with the names and the element sizes that the emulator does not know."""
        tensors = iter(self.tensors.items())
        arrays = []
        for array in activity.arrays:
            if array.shared:
                known = {} if array.name else {"name": "extern_shared", "item_bytes": 4}
            else:
                name, tensor = next(tensors)
                known = {"name": name, "item_bytes": tensor.itemsize}
            arrays.append(array.model_copy(update=known))
        return arrays
