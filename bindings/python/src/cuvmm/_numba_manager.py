"""Numba's memory manager. Importing this makes a reset of a device tell cuvmm first."""

import ctypes
import functools
import weakref
from collections.abc import Callable
from typing import Any

from numba import cuda
from numba.cuda.cudadrv import driver

from ._errors import OutOfMemoryError, UnavailableError
from ._library import check, last_failure, library

_OUT_OF_MEMORY = 2


class MemoryManager(cuda.HostOnlyCUDAMemoryManager):  # type: ignore[misc]
    """Numba names no streams. So, as in its own manager, a free waits for the device, and the frees
    are made in batches."""

    interface_version = 1

    def initialize(self) -> None:
        if not self.deallocations.memory_capacity:
            self.deallocations.memory_capacity = self.get_memory_info().total

    def memalloc(self, size: int) -> Any:
        device = int(self.context.device.id)
        try:
            pointer = _allocate(device, size)
        except driver.CudaAPIError:
            self.deallocations.clear()
            pointer = _allocate(device, size)

        def free(pointer: int) -> None:
            check(library().cuvmm_python_free_plain(device, pointer))

        def release() -> None:
            self.allocations.pop(pointer, None)
            self.deallocations.add_item(free, pointer, size)

        context, address = weakref.proxy(self.context), ctypes.c_void_p(pointer)
        self.allocations[pointer] = driver.AutoFreePointer(
            context, address, size, finalizer=release
        )
        return self.allocations[pointer].own()

    def get_memory_info(self) -> Any:
        return driver.NumbaCUDAMemoryManager.get_memory_info(self)

    def get_ipc_handle(self, memory: Any) -> Any:
        raise UnavailableError("cuvmm's memory has no legacy IPC handle: use cuvmm.Export")


def _allocate(device: int, size: int) -> int:
    if pointer := library().cuvmm_python_allocate_plain(device, max(size, 1)):
        return int(pointer)
    failure = last_failure()
    if isinstance(failure, OutOfMemoryError):
        raise driver.CudaAPIError(_OUT_OF_MEMORY, f"CUDA_ERROR_OUT_OF_MEMORY: {failure}")
    raise failure


def _prepare_and_reset(device: Any, reset: Callable[[Any], None] = driver.Device.reset) -> None:
    library().cuvmm_python_prepare_for_reset(int(device.id))
    reset(device)


driver.Device.reset = functools.wraps(driver.Device.reset)(_prepare_and_reset)
