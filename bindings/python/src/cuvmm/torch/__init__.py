"""cuvmm under PyTorch."""

import contextlib
import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from .._errors import Error, InvalidArgumentError
from .._library import library
from .._pools import Pool, adopt, outside_pools

__all__ = ["graph_pool_handle", "install", "pool_of", "use_pool"]

_OLDEST = (2, 11)
# As in calls.hpp.
_NAMED_POOLS = 1 << 62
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
    import torch

    from . import _build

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
        for name in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
            if os.environ.get(name):
                warnings.warn(
                    f"cuvmm doesn't read {name}: put its settings in CUVMM_CONF", stacklevel=2
                )
        # The class links to the library by its name, which finds the copy that is loaded.
        library()
        built = _build.load()
        built.cuvmm_torch_install.restype = ctypes.c_bool
        built.cuvmm_torch_duplicate_pool.restype = ctypes.c_uint64
        # The swap can't be undone, so all that may fail comes before it.
        methods = _graph_methods(torch.cuda.CUDAGraph, built.cuvmm_torch_capture_has_raised)
        if not built.cuvmm_torch_install():
            raise Error(_TOO_LATE)
        for name, method in methods.items():
            setattr(torch.cuda.CUDAGraph, name, method)
        _installed = built


@contextlib.contextmanager
def use_pool(pool: Pool) -> Iterator[None]:
    """Sends the tensors that this thread makes on the pool's device to `pool`.

    In a coroutine it takes only those of the task, and of the tasks that it starts. Those in a
    capture still go to the graph's pool. A backward pass runs on other threads.
    """
    import torch

    _require_installed()
    # PyTorch makes the workspaces of cuBLAS and cuBLASLt at their first use, and all later
    # products need them awake.
    with torch.cuda.device(_checked(pool).device), outside_pools():
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_blas_handle()
            square = torch.empty(16, 16, dtype=torch.float32, device="cuda")
            torch.nn.functional.linear(square, square, square[0])
            del square
    with pool.use():
        yield


def graph_pool_handle(pool: Pool) -> Any:
    """What `torch.cuda.graph` and its kin take as `pool=`, to capture into an open pool."""
    _require_installed()
    return 0, _NAMED_POOLS + _checked(pool)._handle


def pool_of(graph: Any) -> Pool:
    """The pool that a `torch.cuda.CUDAGraph` was captured into."""
    import torch

    if not isinstance(graph, torch.cuda.CUDAGraph):
        raise TypeError(f"a graph must be a torch.cuda.CUDAGraph, and is {graph!r}")
    handle = _require_installed().cuvmm_torch_duplicate_pool(*map(ctypes.c_uint64, graph.pool()))
    if handle == 0:
        raise InvalidArgumentError("the graph has no pool: it has been reset")
    return adopt("graph", handle)


def _checked(pool: Pool) -> Pool:
    if not isinstance(pool, Pool):
        raise TypeError(f"a pool must be a cuvmm.Pool, and is {pool!r}")
    return pool


def _require_installed() -> ctypes.CDLL:
    if _installed is None:
        raise Error("PyTorch is not on cuvmm: call cuvmm.torch.install() first")
    return _installed


def _graph_methods(graph: type, report: Callable[[], object]) -> dict[str, Callable[..., Any]]:
    """What replaces some methods of `CUDAGraph`."""
    methods = {}
    for name in "capture_begin", "capture_end":
        if not hasattr(graph, name):
            raise Error(f"cuvmm doesn't work with this PyTorch, which has no CUDAGraph.{name}")
        methods[name] = _reporting_failures(getattr(graph, name), report)
    # These allocate a generator's state, which all graphs share. The second is being removed.
    for name in "capture_begin", "register_generator_state":
        if hasattr(graph, name):
            methods[name] = outside_pools()(methods.get(name) or getattr(graph, name))
    return methods


def _reporting_failures(
    method: Callable[..., Any], report: Callable[[], object]
) -> Callable[..., Any]:
    """PyTorch doesn't tell its allocator of a capture that fails."""

    @functools.wraps(method)
    def reporting(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except BaseException:
            report()
            raise

    return reporting
