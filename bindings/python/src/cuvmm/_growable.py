"""Bytes that grow in place, and the views that other libraries take of them."""

import ctypes
from ctypes import c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NoReturn

from ._arguments import as_device, as_stream, as_unsigned
from ._errors import InvalidArgumentError
from ._library import check, ending, library, non_null, settle
from ._pools import Pool

_DLPACK_CUDA, _LEGACY_STREAM, _NO_STREAM = 2, 1, -1

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_void_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Growable:
    """Up to `max_size` bytes for work on `stream`, which grow and shrink at one `pointer`.

    Memory comes `step` bytes at a time. New bytes are undefined. `torch.from_dlpack` and
    `cupy.from_dlpack` view the bytes that it has at the time, and it can't shrink under them.
    The stream must outlive it. It is closed when it is collected.
    """

    __module__ = "cuvmm"

    def __init__(
        self,
        max_size: int,
        *,
        step: int | None = None,
        device: int | None = None,
        stream: object = None,
        pool: Pool | None = None,
    ) -> None:
        sizes = as_unsigned(max_size, "a size"), as_unsigned(step or 0, "a step")
        home = as_device(pool.device if pool and device is None else device)
        handle, pointer, in_pool = c_uint64(), c_void_p(), pool._handle if pool else 0
        self._stream, self._stream_owner = as_stream(stream), stream
        check(library().cuvmm_growable_create(home, in_pool, *sizes, self._stream, handle, pointer))
        self._handle, self._pointer = handle.value, pointer.value or 0
        self._ending = ending(self, library().cuvmm_growable_destroy, self._handle)
        self._longest_array: View | None = None

    @property
    def pointer(self) -> int:
        """Its address, which never changes."""
        return self._pointer

    @property
    def device(self) -> int:
        """The ordinal of its device."""
        return self._figures()[0]

    @property
    def size(self) -> int:
        """Its length in bytes."""
        return self._figures()[1]

    @property
    def capacity(self) -> int:
        """The size up to which it can grow with no driver call."""
        return self._figures()[2]

    def resize(self, size: int) -> None:
        """A failure changes nothing. Shrinking gives memory back, and no graph may use that."""
        size = as_unsigned(size, "a size")
        if size < self.size:
            settle()
        check(library().cuvmm_growable_resize(self._handle, size))

    def reserve(self, capacity: int) -> None:
        """Makes the capacity at least this."""
        check(library().cuvmm_growable_reserve(self._handle, as_unsigned(capacity, "a size")))

    def back(self, offset: int, size: int) -> None:
        """Puts memory behind a range above its size, such as one request's slot in a cache."""
        check(library().cuvmm_growable_back(self._handle, *_as_range(offset, size)))

    def release(self, offset: int, size: int) -> None:
        """Undoes `back`. A step goes back once no range needs it."""
        settle()
        check(library().cuvmm_growable_release(self._handle, *_as_range(offset, size)))

    def record_stream(self, stream: object) -> None:
        """Says that another stream uses it through its pointer."""
        check(library().cuvmm_growable_record_stream(self._handle, as_stream(stream)))

    def view(self, offset: int = 0, size: int | None = None) -> "View":
        """A range within its size, or one that has been backed, for DLPack or as an array."""
        rest = max(self.size - as_unsigned(offset, "an offset"), 0)
        return View(self, *_as_range(offset, rest if size is None else size))

    def close(self) -> None:
        """Frees it, once no view is left. A second call does nothing."""
        settle()
        self._ending()

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self.device

    def __dlpack__(self, **options: Any) -> object:
        return self.view().__dlpack__(**options)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Nobody says when such an array ends, so those bytes stay for the growable's life.

        The same on a `view()` keeps them only while that view lives.
        """
        view = self.view()
        self._longest_array, interface = view, view.__cuda_array_interface__
        return interface

    def __enter__(self) -> "Growable":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a growable can't be copied or pickled")

    def _figures(self) -> tuple[int, int, int]:
        device, size, capacity = c_int(), c_size_t(), c_size_t()
        check(library().cuvmm_growable_describe(self._handle, device, size, capacity, None))
        return device.value, size.value, capacity.value


class View:
    """Bytes of a growable. They keep their memory while this lives, or a tensor made from it."""

    def __init__(self, owner: Growable, offset: int, size: int) -> None:
        self._device, self._stream = owner.device, owner._stream
        self._size, self._pointer = size, owner.pointer + offset
        self._stream_owner = owner._stream_owner
        loan = library().cuvmm_python_lend(owner._handle, offset, size, self._stream)
        self._loan: int = non_null(loan)
        ending(self, library().cuvmm_python_end_loan, self._loan)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a growable is lent only as it is, with no copy")
        if stream is not None and not _NO_STREAM <= stream < 1 << 63:
            raise InvalidArgumentError(f"{stream} is not a stream")
        capsules = ctypes.pythonapi.PyCapsule_IsValid, ctypes.pythonapi.PyCapsule_GetPointer
        name = library().cuvmm_python_capsule_name(*capsules)
        tensor = self._lend(_LEGACY_STREAM if stream is None else stream)
        return _new_capsule(tensor, name, library().cuvmm_python_end_capsule)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # The array may be used on any stream.
        library().cuvmm_python_end_loan(self._lend(_NO_STREAM))
        return {
            "version": 3,
            "shape": (self._size,),
            "typestr": "|u1",
            "data": (self._pointer if self._size else 0, False),
            "strides": None,
            "stream": self._stream or _LEGACY_STREAM,
        }

    def _lend(self, stream: int) -> int:
        return int(non_null(library().cuvmm_python_lend_again(self._loan, stream)))


def _as_range(offset: int, size: int) -> tuple[int, int]:
    return as_unsigned(offset, "an offset"), as_unsigned(size, "a size")
