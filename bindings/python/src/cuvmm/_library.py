"""The C library: finding it, its signatures, and its failures as exceptions."""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, TypeVar

from . import _errors
from ._errors import Error

T = TypeVar("T")

_SONAME = "libcuvmm.so.1"

StatVisitor = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_uint64)

# The result, and then the arguments.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuvmm_last_status": (c_int,),
    "cuvmm_last_error": (c_char_p,),
    "cuvmm_version": (c_char_p,),
    "cuvmm_device_count": (c_int, POINTER(c_int)),
    "cuvmm_allow_peer": (c_int, c_int, c_int),
    "cuvmm_introduce_stream": (c_int, c_int, c_void_p),
    "cuvmm_forget_stream": (c_int, c_void_p),
    "cuvmm_allocate": (c_void_p, c_int, c_size_t, c_void_p),
    "cuvmm_free": (c_int, c_void_p),
    "cuvmm_record_stream": (c_int, c_void_p, c_int, c_void_p),
    "cuvmm_describe": (c_int, c_void_p, POINTER(c_int), POINTER(c_size_t)),
    "cuvmm_set_cold": (c_int, c_void_p, c_int),
    "cuvmm_rebalance": (c_int, c_int),
    "cuvmm_trim": (c_int, c_int, c_size_t, POINTER(c_size_t)),
    "cuvmm_pool_create": (c_int, c_int, c_char_p, c_uint32, c_size_t, POINTER(c_uint64)),
    "cuvmm_pool_destroy": (c_int, c_uint64),
    "cuvmm_pool_abandon": (c_int, c_uint64),
    "cuvmm_pool_trim": (c_int, c_uint64, POINTER(c_size_t)),
    "cuvmm_pool_describe": (c_int, c_uint64, POINTER(c_int), POINTER(c_int), POINTER(c_int)),
    "cuvmm_pool_visit_stats": (c_int, c_uint64, StatVisitor, c_void_p),
    "cuvmm_pool_begin_capture": (c_int, c_uint64, c_void_p),
    "cuvmm_pool_end_capture": (c_int, c_uint64),
    "cuvmm_pool_sleep": (c_int, c_uint64, c_int),
    "cuvmm_pool_wake": (c_int, c_uint64),
    "cuvmm_pool_release_host_memory": (c_int, c_uint64, POINTER(c_size_t)),
    "cuvmm_growable_create": (
        c_int,
        c_int,
        c_uint64,
        c_size_t,
        c_size_t,
        c_void_p,
        POINTER(c_uint64),
        POINTER(c_void_p),
    ),
    "cuvmm_growable_resize": (c_int, c_uint64, c_size_t),
    "cuvmm_growable_reserve": (c_int, c_uint64, c_size_t),
    "cuvmm_growable_back": (c_int, c_uint64, c_size_t, c_size_t),
    "cuvmm_growable_release": (c_int, c_uint64, c_size_t, c_size_t),
    "cuvmm_growable_record_stream": (c_int, c_uint64, c_void_p),
    "cuvmm_growable_describe": (c_int, c_uint64, POINTER(c_int), *[POINTER(c_size_t)] * 3),
    "cuvmm_growable_destroy": (c_int, c_uint64),
    "cuvmm_end_use": (c_int, c_uint64),
    "cuvmm_export": (
        c_int,
        c_void_p,
        POINTER(c_uint64),
        POINTER(c_char_p),
        POINTER(POINTER(c_int)),
        POINTER(c_size_t),
    ),
    "cuvmm_end_export": (c_int, c_uint64),
    "cuvmm_import": (
        c_void_p,
        c_int,
        c_char_p,
        POINTER(c_int),
        c_size_t,
        c_void_p,
        POINTER(c_size_t),
    ),
    "cuvmm_end_import": (c_int, c_void_p),
    "cuvmm_configure": (c_int, c_int, c_char_p),
    "cuvmm_set_limit": (c_int, c_int, c_size_t),
    "cuvmm_settings": (c_char_p, c_int),
    "cuvmm_ignored_settings": (c_char_p, c_int),
    "cuvmm_fallback_reason": (c_char_p, c_int),
    "cuvmm_visit_breakdown": (c_int, c_int, StatVisitor, c_void_p),
    "cuvmm_save_snapshot": (c_int, c_int, c_char_p),
    "cuvmm_visit_stats": (c_int, c_int, StatVisitor, c_void_p),
    "cuvmm_reset_peak_stats": (c_int, c_int),
    "cuvmm_reset_accumulated_stats": (c_int, c_int),
    "cuvmm_ort_alloc_for": (c_void_p, c_int),
}

# Those that are not in the header.
_PRIVATE_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuvmm_python_use": (c_int, c_uint64, c_void_p, POINTER(c_uint64)),
    "cuvmm_python_label": (c_int, c_char_p, c_void_p, POINTER(c_uint64)),
    "cuvmm_python_configure": (c_int, c_char_p, c_bool),
    "cuvmm_python_lend": (c_void_p, c_uint64, c_size_t, c_size_t, ctypes.c_ssize_t),
    "cuvmm_python_lend_again": (c_void_p, c_void_p, ctypes.c_ssize_t),
    "cuvmm_python_end_loan": (None, c_void_p),
    "cuvmm_python_capsule_name": (c_void_p, c_void_p, c_void_p),
    "cuvmm_python_exit": (None,),
    "cuvmm_python_ort_device": (c_int, c_int),
    "cuvmm_python_allocate_plain": (c_uint64, c_int, c_size_t),
    "cuvmm_python_free_plain": (c_int, c_int, c_uint64),
    "cuvmm_python_allocate_unseen": (c_uint64, c_int, c_size_t, c_size_t),
    "cuvmm_python_free_unseen": (c_int, c_int, c_uint64, c_size_t),
    "cuvmm_python_prepare_for_reset": (None, c_int),
}

# By `cuvmm_status`.
_EXCEPTIONS: dict[int, Callable[[str], Error]] = {
    1: _errors.OutOfMemoryError,
    2: _errors.InvalidArgumentError,
    3: _errors.UnavailableError,
    4: _errors.CaptureConflictError,
    5: _errors.DriverError,
    6: _errors.FileError,
    8: _errors.AsleepError,
}

# Each tells the library of the ends of captures, which a host finds only by asking the driver.
_settlers: list[Callable[[], object]] = []


def serve_pytorch(out_of_memory: Callable[[str], Error], settler: Callable[[], object]) -> None:
    _EXCEPTIONS[1] = out_of_memory
    _settlers.append(settler)


def settle() -> None:
    """Comes before what an open capture would stand in the way of."""
    for settler in _settlers:
        settler()


def library_path() -> Path:
    """The package's `libcuvmm.so`, for C code to link to."""
    return Path(__file__).parent / "lib" / "libcuvmm.so"


def include_dir() -> Path:
    """The folder of `cuvmm.h`."""
    return Path(__file__).parent / "include"


def version() -> str:
    """The library's version."""
    return str(library().cuvmm_version().decode())


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = _load()
        for name, (result, *arguments) in (SIGNATURES | _PRIVATE_SIGNATURES).items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise Error(f"cuvmm's C library can't be loaded: {error}") from None
    return loaded


def _load() -> ctypes.CDLL:
    try:
        # A second copy would be a second allocator.
        return ctypes.CDLL(_SONAME, os.RTLD_NOLOAD)
    except OSError:
        # This file only needs `libcuvmm.so`, so the process then knows one copy by both names.
        return ctypes.CDLL(str(library_path().with_name(_SONAME)))


def last_failure() -> Error:
    message = library().cuvmm_last_error().decode(errors="replace")
    return _EXCEPTIONS.get(library().cuvmm_last_status(), Error)(message)


def check(status: int) -> None:
    if status != 0:
        raise last_failure()


def non_null(result: T | None) -> T:
    if result is None:
        raise last_failure()
    return result


def visit_stats(function: Callable[..., int], of: int) -> dict[str, int]:
    found: dict[str, int] = {}
    visitor = StatVisitor(lambda _, name, value: found.update({name.decode(): value}))
    check(function(of, visitor, None))
    return found


def ending(
    owner: object, end: Callable[[int], int], handle: int
) -> "weakref.finalize[[int], object]":
    """Calls `end` once: when the result is called, or `owner` is collected. At exit, it doesn't."""
    finalizer = weakref.finalize(owner, end, handle)
    finalizer.atexit = False
    return finalizer
