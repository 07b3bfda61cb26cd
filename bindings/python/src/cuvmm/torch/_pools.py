"""cuvmm's named pools under PyTorch."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from .._errors import InvalidArgumentError
from .._pools import Pool, adopt, outside_pools
from ._install import require_installed

# As in pool_ids.hpp.
_NAMED_POOLS = 1 << 62


@contextlib.contextmanager
def use_pool(pool: Pool) -> Iterator[None]:
    """Sends the tensors that this thread makes on the pool's device to `pool`.

    In a coroutine it takes only those of the task, and of the tasks that it starts. Those in a
    capture still go to the graph's pool. A backward pass runs on other threads.
    """
    import torch

    require_installed()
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
    require_installed()
    return 0, _NAMED_POOLS + _checked(pool)._handle


def pool_of(graph: Any) -> Pool:
    """The pool that a `torch.cuda.CUDAGraph` was captured into."""
    import torch

    if not isinstance(graph, torch.cuda.CUDAGraph):
        raise TypeError(f"a graph must be a torch.cuda.CUDAGraph, and is {graph!r}")
    handle = require_installed().cuvmm_torch_duplicate_pool(*map(ctypes.c_uint64, graph.pool()))
    if handle == 0:
        raise InvalidArgumentError("the graph has been reset, or its MemPool is not cuvmm's")
    return adopt("graph", handle)


def _checked(pool: Pool) -> Pool:
    if not isinstance(pool, Pool):
        raise TypeError(f"a pool must be a cuvmm.Pool, and is {pool!r}")
    return pool
