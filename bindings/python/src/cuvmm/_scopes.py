"""Making a pool or a label follow the task that chose it, where tasks take turns on a thread."""

import atexit
import contextlib
import ctypes
import functools
import inspect
from array import array
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

from ._library import check, library

_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR

# The handles of the running task's scopes. The C library reads them when it allocates.
_handles: ContextVar[bytes] = ContextVar("cuvmm_scopes", default=b"")

# As `Tasks` in python.rs.
_READERS = (
    "PyGILState_Ensure",
    "PyGILState_Release",
    "PyContextVar_Get",
    "PyBytes_AsStringAndSize",
    "Py_DecRef",
)


@functools.cache
def _tasks() -> "ctypes.Array[ctypes.c_void_p]":
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_handles))
    atexit.register(library().cuvmm_python_exit)
    readers = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in _READERS]
    return (ctypes.c_void_p * (1 + len(readers)))(id(_handles), *readers)


@contextlib.contextmanager
def scope(begin: Callable[[Any, Any, ctypes.c_uint64], int], argument: object) -> Iterator[None]:
    """In a coroutine it covers the task and those that it starts, and otherwise the thread."""
    handle, is_of_task = ctypes.c_uint64(), _is_in_coroutine(inspect.currentframe())
    check(begin(argument, _tasks() if is_of_task else None, handle))
    try:
        if is_of_task:
            _handles.set(_handles.get() + bytes(handle))
        yield
    finally:
        check(library().cuvmm_end_use(handle))
        if is_of_task:
            # A generator may end in another context, where `reset` would fail.
            others = (it for it in array("Q", _handles.get()) if it != handle.value)
            _handles.set(array("Q", others).tobytes())


def _is_in_coroutine(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_flags & _SUSPENDS:
        frame = frame.f_back
    return frame is not None
