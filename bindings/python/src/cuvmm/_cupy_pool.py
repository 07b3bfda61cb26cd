"""What `cupy.get_default_memory_pool()` gives. Each method is about the current device."""

import gc
import os
from typing import Any

import cupy

from . import _cupy_allocator, _devices, _inspection
from ._arguments import as_unsigned
from ._errors import InvalidArgumentError


class MemoryPool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """Its use and its limit are those of CuPy's arrays alone. Its free memory is all the hosts'."""

    def __init__(self) -> None:
        super().__init__()
        self._limits: dict[int, int] = {}

    def malloc(self, size: int) -> Any:
        if (limit := self.get_limit()) > 0 and size > 0:
            room = limit - _cupy_allocator.rounded(size)
            if self.used_bytes() > room:
                gc.collect()
                if (used := self.used_bytes()) > room:
                    raise cupy.cuda.memory.OutOfMemoryError(size, used, limit)
        return _cupy_allocator.allocate(size)

    def free_all_blocks(self, stream: Any = None) -> None:
        """Free memory passes between streams, so it all goes, whatever `stream` is."""
        _devices.trim(device=cupy.cuda.runtime.getDevice())

    def free_all_free(self) -> None:
        self.free_all_blocks()

    def n_free_blocks(self) -> int:
        segments = _inspection.snapshot(cupy.cuda.runtime.getDevice())["segments"]
        return sum(block["state"] == "inactive" for it in segments for block in it["blocks"])

    def used_bytes(self) -> int:
        return sum(_cupy_allocator.sizes[cupy.cuda.runtime.getDevice()].values())

    def free_bytes(self) -> int:
        stats = _inspection.stats(cupy.cuda.runtime.getDevice())
        return stats["reserved_bytes.all.current"] - stats["allocated_bytes.all.current"]

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def get_limit(self) -> int:
        if (device := cupy.cuda.runtime.getDevice()) not in self._limits:
            self._limits[device] = _limit_in_environment()
        return self._limits[device]

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        limit = self._limits[cupy.cuda.runtime.getDevice()] = _as_limit(size, fraction)
        if 0 < limit < self.total_bytes():
            self.free_all_blocks()


def _as_limit(size: int | None, fraction: float | None) -> int:
    """0 is none."""
    if fraction is None:
        return as_unsigned(int(size or 0), "a limit")
    if size is not None or not 0 <= fraction <= 1:
        raise InvalidArgumentError("a limit is either a size, or a fraction from 0 to 1")
    return int(fraction * cupy.cuda.runtime.memGetInfo()[1])


def _limit_in_environment() -> int:
    text = os.environ.get("CUPY_GPU_MEMORY_LIMIT", "").strip() or "0"
    try:
        return (
            _as_limit(None, float(text[:-1]) / 100)
            if text[-1] == "%"
            else _as_limit(int(text), None)
        )
    except ValueError:
        why = f"CUPY_GPU_MEMORY_LIMIT must be bytes or a percentage, and is {text!r}"
        raise InvalidArgumentError(why) from None
