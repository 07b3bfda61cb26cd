import contextlib
import gc
import os
import signal
import threading
import time
import types

import pytest

import cuvmm
from driver import MIB, Stream, stat

cupy = pytest.importorskip("cupy")

SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


def keep_busy():
    """About 0.3 s on the current stream."""
    cupy.RawKernel(SPIN, "spin")((1,), (1,), (cupy.int64(500_000_000),))


def test_installing_needs_no_device_and_twice_is_harmless():
    cuvmm.cupy.install()
    first = cupy.cuda.get_allocator(), cupy.cuda.Stream.__del__
    cuvmm.cupy.install()
    assert (cupy.cuda.get_allocator(), cupy.cuda.Stream.__del__) == first
    assert first[0].__module__.startswith("cuvmm")


@pytest.mark.stand_in
def test_devices_that_have_allocated_reach_each_others_memory(monkeypatch):
    cuvmm.cupy.install()
    monkeypatch.setattr(cupy.cuda.runtime, "deviceCanAccessPeer", lambda peer, owner: True)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: cupy.cuda.Stream.null)
    arrays = []
    for device in 0, 1:
        monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda device=device: device)
        arrays.append(cupy.cuda.get_allocator()(MIB))
    cuvmm.set_limit(2 * MIB, device=1)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.cuda.get_allocator()(4 * MIB)
    for device in 0, 1:
        Stream(1 - device).fill(arrays[device].ptr, MIB, 5)
        assert Stream(device).values(arrays[device].ptr) == {5}

    arrays.append(arrays)
    del arrays
    gc.collect()
    assert stat("allocation", 0) == stat("allocation", 1) == 0


def default_pool(monkeypatch):
    """CuPy has its own copy of the runtime, which the stand-in can't serve."""
    cuvmm.cupy.install()
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: 0)
    monkeypatch.setattr(cupy.cuda.runtime, "memGetInfo", lambda: (0, 1000 * MIB))
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: cupy.cuda.Stream.null)
    return cupy.get_default_memory_pool()


def test_the_default_pool_counts_cupys_arrays_and_gives_memory_back(monkeypatch):
    pool = default_pool(monkeypatch)
    assert isinstance(pool, cupy.cuda.MemoryPool)
    cuvmm.allocate(8 * MIB)
    small, large = pool.malloc(1), pool.malloc(64 * MIB)
    assert (pool.used_bytes(), pool.total_bytes()) == (64 * MIB + 512, 66 * MIB)
    del small, large
    assert (pool.used_bytes(), pool.free_bytes(), pool.n_free_blocks()) == (0, 66 * MIB, 2)
    pool.free_all_blocks()
    assert (pool.total_bytes(), stat("reserved_bytes")) == (0, 8 * MIB)


def test_the_default_pools_limit_is_for_cupy_alone(monkeypatch):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", "10%")
    pool = default_pool(monkeypatch)
    cuvmm.allocate(200 * MIB)
    _full = pool.malloc(pool.get_limit())
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit set to: 104,857,600"):
        pool.malloc(1)
    for wrong in {"size": -1}, {"fraction": 2}, {"size": 1, "fraction": 1}:
        with pytest.raises(ValueError, match="a limit"):
            pool.set_limit(**wrong)
    pool.set_limit(size=0)
    pool.malloc(200 * MIB)
    pool.set_limit(fraction=0.125)
    assert pool.total_bytes() <= pool.get_limit() == 125 * MIB


@pytest.mark.gpu
def test_an_fft_plan_gets_the_memory_that_the_allocator_has_cached():
    cuvmm.cupy.install()
    wave = cupy.ones(3 * 1021 * 1031, "complex64")
    cupy.fft.fft(wave[:8])
    hoard = [cupy.empty(cupy.cuda.runtime.memGetInfo()[0] - 256 * MIB, "uint8")]
    with contextlib.suppress(MemoryError):
        while True:
            hoard.append(cupy.empty(MIB, "uint8"))
    del hoard
    assert round(float(cupy.fft.fft(wave)[0].real) / wave.size, 3) == 1


@pytest.mark.gpu
def test_arrays_come_from_cuvmm_and_go_back():
    cuvmm.cupy.install()
    numbers = cupy.arange(1 << 20, dtype="int64")
    assert cuvmm.describe(numbers.data.ptr) == cuvmm.BlockInfo(device=0, size=8 * MIB)
    assert int(cupy.sort(-numbers)[0]) == 1 - (1 << 20)
    assert cupy.empty(0).data.ptr == 0
    assert cupy.get_default_memory_pool().used_bytes() == 8 * MIB
    del numbers
    assert stat("allocation") == 0


@pytest.mark.gpu
def test_running_out_collects_cycles_and_then_raises_cupys_error():
    cuvmm.cupy.install()
    cuvmm.set_limit(256 * MIB)
    gc.disable()
    cycle = [cupy.empty(200 * MIB, "uint8")]
    cycle.append(cycle)
    del cycle
    kept = cupy.ones(200 * MIB, "uint8")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="209,715,200 bytes"):
        cupy.empty(200 * MIB, "uint8")
    assert int(kept[-1]) == 1


@pytest.mark.gpu
def test_a_busy_stream_keeps_what_it_freed_even_when_it_is_destroyed():
    cuvmm.cupy.install()
    # Loading a kernel may wait for the device, so each runs once beforehand.
    (cupy.full(4, 1, "int32") * 2).sum()
    keep_busy()
    cupy.cuda.Device().synchronize()
    for is_destroyed in False, True:
        stream = cupy.cuda.Stream(non_blocking=True)
        with stream:
            source = cupy.full(16 * MIB, 1, "int32")
            keep_busy()
            doubled, address = source * 2, source.data.ptr
            del source
            done = stream.record()
        if is_destroyed:
            del stream
        with cupy.cuda.Stream(non_blocking=True):
            other = cupy.full(16 * MIB, 5, "int32")
        assert not done.done
        assert other.data.ptr != address
        cupy.cuda.Device().synchronize()
        assert int(doubled.sum()) == 32 * MIB


@pytest.mark.gpu
@pytest.mark.parametrize("is_default", [False, True])
def test_a_stream_that_never_allocates_holds_an_array_back(is_default):
    cuvmm.cupy.install()
    home, third = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with home:
        source, result = (cupy.full(16 * MIB, 1, "int32") for _ in range(2))
        result += source
        keep_busy()
    home.synchronize()
    with cupy.cuda.Stream.null if is_default else cupy.cuda.Stream(non_blocking=True) as user:
        keep_busy()
        result += source
    del source
    with third:
        cupy.full(16 * MIB, 7, "int32")
    assert not user.done
    user.synchronize()
    assert int(result.sum()) == 48 * MIB


@pytest.mark.gpu
def test_an_interrupt_during_a_wait_arrives_and_leaks_nothing():
    cuvmm.cupy.install()
    numbers = cupy.ones(4)
    float(numbers.sum())
    # A shell's background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    keep_busy()
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        float(numbers.sum()), time.sleep(1)
    assert stat("allocation") == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_external_stream_gets_a_warning():
    cuvmm.cupy.install()
    with (
        pytest.warns(UserWarning, match="forget_stream"),
        cupy.cuda.ExternalStream(Stream().handle),
    ):
        cupy.empty(4)


@pytest.mark.gpu
def test_threads_with_streams_of_their_own_leave_nothing_behind():
    def work(value):
        with cupy.cuda.Stream.ptds if value % 2 else cupy.cuda.Stream():
            sums.append(int(cupy.full(16 * MIB, value, "int32").sum()) // (16 * MIB))

    cuvmm.cupy.install()
    sums = []
    for value in range(100):
        thread = threading.Thread(target=work, args=[value])
        thread.start()
        thread.join()
    assert sums == list(range(100))
    assert cuvmm.stats()["reserved_bytes.all.peak"] <= 160 * MIB
    cuvmm.trim()
    assert stat("reserved_bytes") == 0


@pytest.mark.gpu
def test_a_borrowed_stream_is_kept_alive():
    cuvmm.cupy.install()
    owner = cupy.cuda.Stream()
    foreign = types.SimpleNamespace(__cuda_stream__=owner.__cuda_stream__)
    with cupy.cuda.Stream.from_external(foreign):
        numbers = cupy.ones(MIB)
    handle = owner.ptr
    del owner, foreign, numbers
    gc.collect()
    assert cupy.cuda.Stream().ptr != handle
    assert cuvmm.trim() > 0


@pytest.mark.gpu
def test_a_capture_allocates_from_a_graph_pool():
    cuvmm.cupy.install()
    stream, pool, x = cupy.cuda.Stream(non_blocking=True), cuvmm.Pool("graph"), cupy.ones(MIB)
    (x * 2 + 1).sum().get()
    with stream, pool.capture(stream):
        stream.begin_capture()
        y = x * 2 + 1
        graph = stream.end_capture()
    cuvmm.trim()
    with stream:
        sentinel = cupy.full(MIB, 9.0)
        x[:] = 3
        graph.launch(stream)
        assert (float(y.sum()), float(sentinel.sum())) == (7 * MIB, 9 * MIB)

        stream.begin_capture()
        with pytest.raises(cuvmm.Error, match="a pool in C"):
            x * 2
        stream.end_capture()
