"""CuPy's allocating function. Importing this makes its streams say when they come and go."""

import functools
import gc
import operator
import sys
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import cupy

from . import _blocks, _devices, _inspection
from ._errors import OutOfMemoryError
from ._library import last_failure, library

_allocate = library().cuvmm_allocate
_free = library().cuvmm_free
_introduce_stream = library().cuvmm_introduce_stream
_forget_stream = library().cuvmm_forget_stream

_BLOCK = 512
_LAST_DEFAULT_STREAM = 2
_EXTERNAL_STREAM = (
    "cuvmm may record events on an external stream at any time: call cuvmm.forget_stream(stream) "
    "before such a stream is destroyed"
)

# The devices that CuPy has allocated on. Each may use the memory of those that it can reach.
_devices_in_use: set[int] = set()
_introducing = threading.RLock()

# Wrappers of other libraries' streams, by handle. Nothing says when those are destroyed, so they
# are kept alive instead.
_borrowed_streams: dict[int, Any] = {}

# By device, the size of each of CuPy's live blocks.
sizes: "defaultdict[int, dict[weakref.ref[Any], int]]" = defaultdict(dict)


class _Memory(cupy.cuda.BaseMemory):  # type: ignore[misc]
    # No Python code runs here. It would be the first after a wait, and swallow a Ctrl-C.
    __del__ = property(operator.attrgetter("free"))
    free: Callable[[], object] = tuple


def allocate(size: int) -> Any:
    device, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream()
    if device not in _devices_in_use:
        _introduce(device)
    if _is_borrowed(stream):
        _borrowed_streams.setdefault(stream.ptr, stream)
    elif not isinstance(stream, cupy.cuda.Stream) and stream.ptr > _LAST_DEFAULT_STREAM:
        warnings.warn(_EXTERNAL_STREAM, stacklevel=1)
    memory = _Memory()
    memory.device_id, memory.size = device, size
    if size > 0:
        memory.ptr = _allocate(device, size, stream.ptr) or _try_again(size, device, stream)
        memory.free = functools.partial(_free, memory.ptr)
        sizes[device][weakref.ref(memory, sizes[device].pop)] = rounded(size)
    return cupy.cuda.MemoryPointer(memory, 0)


def rounded(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK


def _try_again(size: int, device: int, stream: Any) -> int:
    if not isinstance(failure := last_failure(), OutOfMemoryError):
        raise failure
    # Arrays in reference cycles may be all that stands in the way.
    gc.collect()
    try:
        return _blocks.allocate(size, device=device, stream=stream.ptr)
    except OutOfMemoryError as error:
        held = _inspection.stats(device)["reserved_bytes.all.current"]
        raise cupy.cuda.memory.OutOfMemoryError(size, held) from error


def _introduce(device: int) -> None:
    with _introducing:
        # The default stream may use any array, so cuvmm must know it even if it allocates none.
        _introduce_stream(device, None)
        # CuPy turns peer access on by itself, in a way that doesn't reach mapped chunks.
        for other in list(_devices_in_use):
            for peer, owner in (device, other), (other, device):
                if cupy.cuda.runtime.deviceCanAccessPeer(peer, owner):
                    _devices.allow_peer(owner, peer)
        _devices_in_use.add(device)


def _is_borrowed(stream: Any) -> bool:
    return getattr(stream, "_foreign_stream_ref", None) is not None


_create = cupy.cuda.Stream.__init__


@functools.wraps(_create)
def _create_and_announce(stream: Any, *arguments: Any, **options: Any) -> None:
    """CuPy records no streams, so cuvmm must know all that may use an array."""
    _create(stream, *arguments, **options)
    if stream.ptr > _LAST_DEFAULT_STREAM:
        _introduce_stream(stream.device_id, stream.ptr)


def _forget_and_destroy(
    stream: Any,
    destroy: Callable[[Any], None] = cupy.cuda.Stream.__del__,
    is_finalizing: Callable[[], bool] = sys.is_finalizing,
) -> None:
    if is_finalizing():
        return
    # A stream that can't be forgotten is better leaked than destroyed.
    if _is_borrowed(stream) or _forget_stream(getattr(stream, "ptr", 0)) == 0:
        destroy(stream)


cupy.cuda.Stream.__init__ = _create_and_announce
cupy.cuda.Stream.__del__ = _forget_and_destroy
