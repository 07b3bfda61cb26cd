"""Putting cuvmm in place of PyTorch's allocator."""

import ctypes
import threading

from .. import _library
from .._devices import configure_all
from .._errors import Error
from ._settings import Settings

_OLDEST = (2, 11)
_TOO_LATE = (
    "cuvmm.torch.install() comes too late: PyTorch has already started CUDA with its own "
    "allocator. Call it first, before anything uses the GPU or asks for a device's properties."
)

_lock = threading.Lock()
_installed: ctypes.CDLL | None = None


def install() -> None:
    """Replaces PyTorch's CUDA allocator. It must come before PyTorch starts CUDA.

    The first call compiles a small C++ class, which is then cached. A second call does nothing.
    It doesn't start CUDA itself, so the process can still fork. A failure leaves PyTorch as it was.
    """
    install_with(reads_environment=False)


def install_with(*, reads_environment: bool) -> None:
    import torch

    from . import _build, _errors, _places, _wrappers

    global _installed
    with _lock:
        if _installed is not None:
            return
        if torch.version.cuda is None:
            raise Error(f"PyTorch {torch.__version__} was built without CUDA")
        if _build.torch_version() < _OLDEST:
            oldest = ".".join(map(str, _OLDEST))
            raise Error(f"cuvmm needs PyTorch {oldest} or later, and this is {torch.__version__}")
        if torch.cuda.is_initialized():
            raise Error(_TOO_LATE)
        # This also loads the library, which the class then finds by its name.
        make_chunks_exportable()
        tell_pytorch = _wrappers.original(torch._C, "_accelerator_setAllocatorSettings")
        settings = Settings(tell_pytorch, reads_environment=reads_environment)
        built = _build.load()
        built.cuvmm_torch_install.restype = ctypes.c_bool
        built.cuvmm_torch_may_have_graphs.restype = ctypes.c_bool
        built.cuvmm_torch_serves_pool.restype = ctypes.c_bool
        built.cuvmm_torch_duplicate_pool.restype = ctypes.c_uint64
        replacements = _wrappers.replacements(built, settings)
        settings.read_environment()

        # The swap can't be undone, so all that may fail comes before it.
        if not built.cuvmm_torch_install(_places.name_place):
            raise Error(_TOO_LATE)
        for (owner, name), new in replacements.items():
            setattr(owner, name, new)
        torch.cuda._lazy_call(settings.settle)
        _library.serve_pytorch(_errors.out_of_memory, built.cuvmm_torch_settle)
        _installed = built


def make_chunks_exportable() -> None:
    """Any tensor may be sent to another process, or registered with NCCL."""
    configure_all("exportable:true", are_defaults=True)


def require_installed() -> ctypes.CDLL:
    if _installed is None:
        raise Error("PyTorch is not on cuvmm: set CUVMM=1, or call cuvmm.torch.install() first")
    return _installed
