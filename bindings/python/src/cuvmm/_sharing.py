"""Blocks that go to other processes, and that come from them."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint64
from typing import Any, NoReturn

from ._arguments import as_device, as_stream, as_text, as_unsigned
from ._blocks import describe
from ._errors import InvalidArgumentError
from ._library import check, ending, library, non_null


class Export(AbstractContextManager["Export"]):
    """The exportable block at `pointer`, as a `description` and `descriptors`.

    Until this is closed or collected, the memory is not moved, reused or put to sleep. An importer
    can read and write all that lies in the block's chunks, and nothing orders its work.
    """

    __module__ = "cuvmm"

    def __init__(self, pointer: int) -> None:
        handle, text, numbers, count = c_uint64(), c_char_p(), POINTER(c_int)(), c_size_t()
        check(
            library().cuvmm_export(as_unsigned(pointer, "a pointer"), handle, text, numbers, count)
        )
        self._ending = ending(self, library().cuvmm_end_export, handle.value)
        self.description = (text.value or b"").decode()
        self._descriptors = tuple(numbers[: count.value])

    @property
    def descriptors(self) -> tuple[int, ...]:
        """For `socket.send_fds` or `pass_fds`. They stay the export's to close."""
        if not self._ending.alive:
            raise InvalidArgumentError("the export has been closed")
        return self._descriptors

    def close(self) -> None:
        """Comes once the importers have finished, or have died."""
        check(self._ending() or 0)

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an export can't be pickled: send its descriptors with socket.send_fds")


class Import(AbstractContextManager["Import"]):
    """Another process's `Export`, mapped at `pointer` with `size` bytes, for work on `stream`.

    `torch.as_tensor(it)` and `cupy.asarray(it)` give its bytes, and keep it alive.
    """

    __module__ = "cuvmm"

    def __init__(
        self,
        description: str | bytes,
        descriptors: Iterable[int],
        *,
        device: int | None = None,
        stream: object = None,
    ) -> None:
        if isinstance(description, bytes | bytearray | memoryview):
            description = bytes(description).decode(errors="replace")
        if isinstance(description, str):
            description = description.rstrip("\0")
        text = as_text(description, "a description")
        numbers = [as_unsigned(it, "a descriptor", 2**31 - 1) for it in descriptors]
        given = (c_int * len(numbers))(*numbers), len(numbers)
        mapped = library().cuvmm_import(as_device(device), text, *given, as_stream(stream), None)
        pointer = non_null(mapped)
        self._ending = ending(self, library().cuvmm_end_import, pointer)
        self.pointer: int = pointer
        info = describe(pointer)
        self.device, self.size = info.device, info.size

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self._ending.alive:
            raise InvalidArgumentError("the import has been closed")
        return {
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self.pointer, False),
            "version": 3,
        }

    def close(self) -> None:
        """Unmaps it, after the work that the known streams have now. Collecting it does too.

        No tensor or array that was made of it may be used afterwards.
        """
        if self._ending.alive:
            check(library().cuvmm_end_import(self.pointer))
            self._ending.detach()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an import can't be copied or pickled")
