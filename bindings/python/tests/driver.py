"""The few driver calls that the tests make themselves, on the real driver or the stand-in."""

import contextlib
import ctypes
import functools
from ctypes import byref, c_size_t, c_uint32, c_void_p

import cuvmm

MIB = 1 << 20
NON_BLOCKING = 1


@functools.cache
def library():
    try:
        return ctypes.CDLL("libcuda.so")
    except OSError:
        return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    words = [c_size_t(it) if isinstance(it, int) else it for it in arguments]
    code = getattr(library(), name)(*words)
    assert code == 0, f"{name} failed with {code}"


def made_by(name, *arguments):
    made = c_void_p()
    call(name, byref(made), *arguments)
    return made.value


@contextlib.contextmanager
def context(device=0):
    call("cuInit", 0)
    call("cuCtxPushCurrent_v2", made_by("cuDevicePrimaryCtxRetain", device))
    yield
    made_by("cuCtxPopCurrent_v2")


def stat(name, device=0):
    return cuvmm.stats(device)[f"{name}.all.current"]


class Stream:
    """A new non-blocking stream, or a default one by its handle."""

    def __init__(self, device=0, handle=None):
        self.device = device
        with context(device):
            self.handle = made_by("cuStreamCreate", NON_BLOCKING) if handle is None else handle
            self._flag = c_uint32.from_address(made_by("cuMemHostAlloc", 4, 0))
            self._flag.value = 0
            self._bytes = made_by("cuMemHostAlloc", MIB, 0)

    def __cuda_stream__(self):
        return 0, self.handle

    def _call(self, name, *arguments):
        with context(self.device):
            call(name, *arguments)

    def stall(self):
        """Holds back what is queued next, until `resume`."""
        flag = ctypes.addressof(self._flag)
        self._call("cuStreamWaitValue32_v2", self.handle, flag, self._flag.value + 1, 0)

    def resume(self):
        self._flag.value += 1

    def finish(self):
        self._call("cuStreamSynchronize", self.handle)

    def destroy(self):
        self._call("cuStreamDestroy_v2", self.handle)

    def fill(self, pointer, size, value):
        self._call("cuMemsetD8Async", pointer, value, size, self.handle)

    def copy(self, to, source, size):
        self._call("cuMemcpyDtoDAsync_v2", to, source, size, self.handle)

    def fetch(self, pointer):
        """Queues a copy of one MiB, for `fetched`."""
        self._call("cuMemcpyDtoHAsync_v2", self._bytes, pointer, MIB, self.handle)

    def fetched(self):
        return set(ctypes.string_at(self._bytes, MIB))

    def values(self, pointer):
        """The different bytes in one MiB."""
        self.fetch(pointer)
        self.finish()
        return self.fetched()

    def filled(self, size, value):
        pointer = cuvmm.allocate(size, device=self.device, stream=self)
        self.fill(pointer, size, value)
        return pointer

    def begin_capture(self):
        self._call("cuStreamBeginCapture_v2", self.handle, 0)

    def end_capture(self):
        graph = c_void_p()
        with context(self.device):
            call("cuStreamEndCapture", self.handle, byref(graph))
            return made_by("cuGraphInstantiateWithFlags", graph, 0)

    def launch(self, graph):
        self._call("cuGraphLaunch", graph, self.handle)
