"""cuvmm under PyTorch."""

import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

from .._errors import Error
from .._library import library

__all__ = ["install"]

_OLDEST = (2, 11)
_TOO_LATE = (
    "cuvmm.torch.install() comes too late: PyTorch has already started CUDA with its own "
    "allocator. Call it first, before anything uses the GPU or asks for a device's properties."
)

_lock = threading.Lock()
_is_installed = False


def install() -> None:
    """Replaces PyTorch's CUDA allocator. It must come before PyTorch starts CUDA.

    The first call compiles a small C++ class, which takes a few seconds and is cached. A second
    call does nothing. It doesn't start CUDA itself, so the process can still fork.
    """
    import torch

    from . import _build

    global _is_installed
    with _lock:
        if _is_installed:
            return
        if torch.version.cuda is None:
            raise Error(f"PyTorch {torch.__version__} was built without CUDA")
        if _build.torch_version() < _OLDEST:
            oldest = ".".join(map(str, _OLDEST))
            raise Error(f"cuvmm needs PyTorch {oldest} or later, and this is {torch.__version__}")
        if torch.cuda.is_initialized():
            raise Error(_TOO_LATE)
        # The class links to the library by its name, which finds the copy that is loaded.
        library()
        built = _build.load()
        built.cuvmm_torch_install.restype = ctypes.c_bool
        if not built.cuvmm_torch_install():
            raise Error(_TOO_LATE)
        for edge in "capture_begin", "capture_end":
            _report_failures(torch.cuda.CUDAGraph, edge, built.cuvmm_torch_capture_has_raised)
        _is_installed = True
    for name in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        if os.environ.get(name):
            warnings.warn(
                f"cuvmm doesn't read {name}: put its settings in CUVMM_CONF", stacklevel=2
            )


def _report_failures(owner: type, name: str, report: Callable[[], object]) -> None:
    """PyTorch doesn't tell its allocator of a capture that fails."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def reporting(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except BaseException:
            report()
            raise

    setattr(owner, name, reporting)
