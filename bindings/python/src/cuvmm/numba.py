"""cuvmm under Numba's CUDA target."""

__all__ = ["install"]


def install() -> None:
    """Makes Numba's device arrays come from cuvmm. Call it before Numba first uses a device."""
    from numba import cuda

    from ._numba_manager import MemoryManager

    cuda.set_memory_manager(MemoryManager)
