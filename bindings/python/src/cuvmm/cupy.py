"""cuvmm under CuPy."""

__all__ = ["install"]


def install() -> None:
    """Makes CuPy allocate from cuvmm, on every device and thread. A second call does no harm.

    Arrays that exist stay in CuPy's own pool, so call this first.
    """
    import cupy

    from . import _cupy_allocator

    cupy.cuda.set_allocator(_cupy_allocator.allocate)
