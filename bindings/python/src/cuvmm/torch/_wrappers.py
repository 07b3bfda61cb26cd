"""The functions of PyTorch's that are wrapped, for what it doesn't tell its allocator."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from .._errors import Error
from .._pools import outside_pools
from ._settings import Settings

Function = Callable[..., Any]
# By the owner, and the name.
Replacements = dict[tuple[Any, str], Any]
# With less free on the device, the driver may need the cache's memory for the graph itself.
_ROOM_FOR_A_GRAPH = 256 << 20


def original(owner: Any, name: str) -> Any:
    if not hasattr(owner, name):
        raise Error(f"cuvmm doesn't work with this PyTorch, which has no {owner.__name__}.{name}")
    return getattr(owner, name)


def replacements(built: ctypes.CDLL, settings: Settings) -> Replacements:
    """It changes nothing yet."""
    graph, storage, core = torch.cuda.CUDAGraph, torch.UntypedStorage, torch._C
    new: Replacements = {}
    for name in "capture_begin", "capture_end":
        new[graph, name] = _reporting_failures(original(graph, name), built)
    # These allocate a generator's state, which all graphs share. The second is being removed.
    for name in "capture_begin", "register_generator_state":
        if hasattr(graph, name):
            new[graph, name] = outside_pools()(new.get((graph, name)) or getattr(graph, name))
    scope = torch.cuda.graph
    new[scope, "__enter__"] = _keeping_the_cache(original(scope, "__enter__"), built)
    name = "_new_shared_cuda"
    new[storage, name] = staticmethod(_with_receipt(original(storage, name)))
    name = "_cuda_memorySnapshot"
    new[core, name] = _with_whole_segments(original(core, name), built)
    new[core, "_accelerator_setAllocatorSettings"] = lambda text: settings.change(text)
    return new


def _reporting_failures(method: Function, built: ctypes.CDLL) -> Function:
    """PyTorch doesn't tell its allocator of a capture that fails."""

    @functools.wraps(method)
    def reporting(*arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except BaseException:
            built.cuvmm_torch_capture_has_raised()
            raise

    return reporting


def _keeping_the_cache(enter: Function, built: ctypes.CDLL) -> Function:
    """PyTorch empties the cache so that a graph can have that memory, which ours can anyway.

    A trim changes the addresses of later tensors, and `torch.compile` records again for each new
    set of those. So a further capture into a pool makes none.
    """

    @functools.wraps(enter)
    def entering(scope: Any) -> Any:
        device = scope.capture_stream.device_index
        ids = [getattr(pool, "id", pool) for pool in scope.pool]
        is_served = any(
            built.cuvmm_torch_serves_pool(device, *map(ctypes.c_uint64, it)) for it in ids
        )
        built.cuvmm_torch_keep_cache(
            is_served and torch.cuda.mem_get_info(device)[0] >= _ROOM_FOR_A_GRAPH
        )
        try:
            return enter(scope)
        finally:
            built.cuvmm_torch_keep_cache(False)

    return entering


def _with_receipt(receive: Function) -> Function:
    """Adds the place of PyTorch's counter to a tensor's handle, as ipc.hpp reads it."""

    @functools.wraps(receive)
    def receiving(*arguments: Any) -> Any:
        match arguments:
            case [device, bytes(handle), size, offset, bytes(file), int(place), *event] if (
                handle.startswith(b"cuvmm-ipc ")
            ):
                handle = b"%b %b %d" % (handle, file, place)
                return receive(device, handle, size, offset, file, place, *event)
        return receive(*arguments)

    return receiving


def _with_whole_segments(snapshot: Function, built: ctypes.CDLL) -> Function:
    @functools.wraps(snapshot)
    def whole(*arguments: Any, **options: Any) -> Any:
        built.cuvmm_torch_want_whole_segments(True)
        try:
            return snapshot(*arguments, **options)
        finally:
            built.cuvmm_torch_want_whole_segments(False)

    return whole
