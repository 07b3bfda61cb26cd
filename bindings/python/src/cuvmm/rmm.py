"""cuvmm under RMM, and so under cuDF and cuML."""

import functools
from collections.abc import Callable
from typing import Any

from ._arguments import MAX_DEVICES
from ._library import last_failure, library

__all__ = ["install"]


def install() -> None:
    """Makes cuvmm the memory resource of every device. Buffers that exist keep their own."""
    import rmm

    # Asking how many devices there are would start CUDA, which a later fork can't bear.
    for device in range(MAX_DEVICES):
        rmm.mr.set_per_device_resource(device, rmm.mr.CallbackMemoryResource(*_callbacks(device)))


# RMM's C++ side may call them after Python has dropped their resource.
@functools.cache
def _callbacks(device: int) -> tuple[Callable[[int, Any], int], Callable[[int, int, Any], None]]:
    # Buffers are still freed once Python has cleared the modules.
    free = library().cuvmm_python_free_unseen

    def allocate(size: int, stream: Any) -> int:
        pointer = library().cuvmm_python_allocate_unseen(device, size, stream.__cuda_stream__()[1])
        if pointer == 0 and size > 0:
            raise last_failure()
        return int(pointer)

    def deallocate(pointer: int, _size: int, stream: Any) -> None:
        if free(device, pointer, stream.__cuda_stream__()[1]) != 0:
            raise last_failure()

    return allocate, deallocate
