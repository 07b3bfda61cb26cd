"""cuvmm under CuPy."""

__all__ = ["install"]


def install() -> None:
    """Makes CuPy allocate from cuvmm, on every device and thread. A second call does no harm.

    Arrays that exist stay in CuPy's own pool, so call this first.
    """
    import cupy

    from ._cupy_pool import MemoryPool

    if not isinstance(cupy.get_default_memory_pool(), MemoryPool):
        cupy._default_memory_pool = MemoryPool()
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
