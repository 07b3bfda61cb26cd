"""The C library: finding it, its signatures, and its failures as exceptions."""

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ._errors import Error, InvalidArgumentError, OutOfMemoryError

StatVisitor = ctypes.CFUNCTYPE(None, c_void_p, c_char_p, c_uint64)

# The result, and then the arguments.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuvmm_last_status": (c_int,),
    "cuvmm_last_error": (c_char_p,),
    "cuvmm_version": (c_char_p,),
    "cuvmm_device_count": (c_int, POINTER(c_int)),
    "cuvmm_allow_peer": (c_int, c_int, c_int),
    "cuvmm_push_label": (c_int, c_char_p),
    "cuvmm_pop_label": (c_int,),
    "cuvmm_forget_stream": (c_int, c_void_p),
    "cuvmm_allocate": (c_void_p, c_int, c_size_t, c_void_p),
    "cuvmm_free": (c_int, c_void_p),
    "cuvmm_record_stream": (c_int, c_void_p, c_int, c_void_p),
    "cuvmm_describe": (c_int, c_void_p, POINTER(c_int), POINTER(c_size_t)),
    "cuvmm_trim": (c_int, c_int, c_size_t, POINTER(c_size_t)),
    "cuvmm_graph_pool_create": (c_int, c_int, POINTER(c_uint64)),
    "cuvmm_graph_pool_begin": (c_int, c_uint64, c_void_p),
    "cuvmm_graph_pool_end": (c_int, c_uint64),
    "cuvmm_graph_pool_destroy": (c_int, c_uint64),
    "cuvmm_graph_pool_abandon": (c_int, c_uint64),
    "cuvmm_configure": (c_int, c_int, c_char_p),
    "cuvmm_set_limit": (c_int, c_int, c_size_t),
    "cuvmm_settings": (c_char_p, c_int),
    "cuvmm_save_snapshot": (c_int, c_int, c_char_p),
    "cuvmm_visit_stats": (c_int, c_int, StatVisitor, c_void_p),
    "cuvmm_reset_peak_stats": (c_int, c_int),
    "cuvmm_reset_accumulated_stats": (c_int, c_int),
    "cuvmm_ort_alloc_for": (c_void_p, c_int),
}

_EXCEPTIONS = {1: OutOfMemoryError, 2: InvalidArgumentError}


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
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(loaded, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise Error(f"cuvmm's C library can't be loaded: {error}") from None
    return loaded


def _load() -> ctypes.CDLL:
    try:
        # A second copy would be a second allocator.
        return ctypes.CDLL(library_path().name, os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL(str(library_path()))


def last_failure() -> Error:
    message = library().cuvmm_last_error().decode(errors="replace")
    return _EXCEPTIONS.get(library().cuvmm_last_status(), Error)(message)


def check(status: int) -> None:
    if status != 0:
        raise last_failure()
