"""Blocks by their pointers, and their streams.

A `stream` is a handle, None for the legacy stream, or a stream of PyTorch, CuPy or cuda.core.
"""

from ctypes import c_int, c_size_t
from dataclasses import dataclass

from ._arguments import as_device, as_stream, as_unsigned
from ._library import check, last_failure, library, settle


@dataclass(frozen=True, kw_only=True)
class BlockInfo:
    """The `device` that a block is on, and the `size` that was asked for."""

    __module__ = "cuvmm"

    device: int
    size: int


def allocate(size: int, *, device: int | None = None, stream: object = None) -> int:
    """Allocates `size` bytes for work on `stream`, and gives the pointer, or 0 for 0 bytes.

    The stream must not be destroyed before `forget_stream`.
    """
    size = as_unsigned(size, "a size")
    pointer: int | None = library().cuvmm_allocate(as_device(device), size, as_stream(stream))
    if pointer is None and size > 0:
        raise last_failure()
    return pointer or 0


def free(pointer: int) -> None:
    """Frees a block, after the work that is queued on it."""
    check(library().cuvmm_free(as_unsigned(pointer, "a pointer")))


def describe(pointer: int) -> BlockInfo:
    """What is known of the live block, or the import, that starts at `pointer`."""
    device, size = c_int(), c_size_t()
    check(library().cuvmm_describe(as_unsigned(pointer, "a pointer"), device, size))
    return BlockInfo(device=device.value, size=size.value)


def record_stream(pointer: int, stream: object, *, device: int | None = None) -> None:
    """Says that `stream` uses a block of another stream. Its `device` is the block's by default."""
    pointer, handle = as_unsigned(pointer, "a pointer"), as_stream(stream)
    if pointer != 0:
        device = describe(pointer).device if device is None else device
        check(library().cuvmm_record_stream(pointer, as_device(device), handle))


def set_cold(pointer: int, *, cold: bool = True) -> None:
    """Marks a block as seldom used, so that `rebalance` sends it to the host, or unmarks it.

    A tensor's block starts at `tensor.untyped_storage().data_ptr()`.
    """
    check(library().cuvmm_set_cold(as_unsigned(pointer, "a pointer"), bool(cold)))


def introduce_stream(stream: object, *, device: int | None = None) -> None:
    """Tells cuvmm of a stream that may use the blocks of others without allocating any."""
    check(library().cuvmm_introduce_stream(as_device(device), as_stream(stream)))


def forget_stream(stream: object) -> None:
    """Comes before a stream that cuvmm has been given is destroyed."""
    settle()
    check(library().cuvmm_forget_stream(as_stream(stream)))
