"""Blocks by their pointers, and their streams."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuvmm
from driver import MIB, Stream, context, stat

PER_THREAD = 2


def test_a_bad_free_is_an_error_that_changes_nothing():
    stream = Stream()
    gone, kept = stream.filled(4 * MIB, 1), stream.filled(4 * MIB + 1, 2)
    cuvmm.free(gone)
    before = cuvmm.stats(), cuvmm.snapshot()
    for pointer in gone, 0x1000, kept + 512, kept + 1:
        for misuse in (
            cuvmm.free,
            cuvmm.describe,
            lambda it: cuvmm.record_stream(it, stream, device=0),
        ):
            with pytest.raises(cuvmm.InvalidArgumentError, match=f"{pointer:#x} is not the start"):
                misuse(pointer)
    assert (cuvmm.stats(), cuvmm.snapshot()) == before
    assert stream.values(kept) == {2}

    # A free takes no size, so there is no wrong one.
    assert cuvmm.describe(kept) == cuvmm.BlockInfo(device=0, size=4 * MIB + 1)
    cuvmm.free(kept)
    assert stat("requested_bytes") == stat("allocation") == 0


def test_nothing_is_the_null_pointer():
    assert cuvmm.allocate(0) == 0
    cuvmm.record_stream(0, None)
    cuvmm.free(0)
    assert cuvmm.stats()["allocation.all.allocated"] == 0


def test_running_out_gives_figures_and_the_allocator_goes_on():
    cuvmm.set_limit(64 * MIB)
    kept = cuvmm.allocate(40 * MIB)
    for size in 40 * MIB, 2**64 - 1:
        with pytest.raises(cuvmm.OutOfMemoryError, match=r"(?s)40.00 MiB  live.*limit is 64"):
            cuvmm.allocate(size)
    cuvmm.set_limit(None)
    assert cuvmm.allocate(40 * MIB) not in (0, kept)


def test_a_recorded_stream_holds_a_block_back_from_its_own():
    home, user = Stream(), Stream()
    pointer = home.filled(8 * MIB, 1)
    home.finish()
    user.stall()
    user.fetch(pointer)
    cuvmm.record_stream(pointer, user)
    cuvmm.free(pointer)
    home.filled(8 * MIB, 2)
    home.finish()
    user.resume()
    user.finish()
    assert user.fetched() == {1}
    assert home.filled(8 * MIB, 3) == pointer


def test_a_stream_that_was_not_recorded_holds_a_block_back_from_the_others():
    home, user, third = Stream(), Stream(), Stream()
    pointer = home.filled(8 * MIB, 1)
    home.finish()
    cuvmm.introduce_stream(user)
    user.stall()
    user.fetch(pointer)
    cuvmm.free(pointer)
    third.filled(8 * MIB, 2)
    third.finish()

    threading.Timer(0.2, user.resume).start()
    assert cuvmm.trim() == 8 * MIB
    assert user.fetched() == {1}


def test_a_forgotten_stream_can_be_destroyed_with_blocks_and_work():
    leaver, other = Stream(), Stream()
    freed, kept = leaver.filled(8 * MIB, 1), leaver.filled(8 * MIB, 2)
    leaver.finish()
    leaver.stall()
    leaver.fetch(freed)
    for stream in leaver, leaver, None, PER_THREAD:
        cuvmm.forget_stream(stream)
    cuvmm.free(freed)
    assert other.filled(8 * MIB, 3) != freed
    other.finish()
    leaver.resume()
    leaver.destroy()

    cuvmm.trim()
    assert leaver.fetched() == {1}
    assert other.values(kept) == {2}
    cuvmm.free(kept)
    assert Stream().filled(8 * MIB, 4) != 0


def test_streams_that_come_and_go_share_the_same_memory():
    for value in range(50):
        stream = Stream()
        pointer = stream.filled(16 * MIB, value)
        assert stream.values(pointer) == {value}
        cuvmm.forget_stream(stream)
        stream.destroy()
        cuvmm.free(pointer)
    assert cuvmm.stats()["reserved_bytes.all.peak"] == 16 * MIB


def test_another_threads_default_stream_holds_a_block_back():
    def read():
        cuvmm.free(user.filled(MIB, 0))
        user.stall()
        user.fetch(pointer)

    home, user = Stream(), Stream(handle=PER_THREAD)
    pointer = home.filled(8 * MIB, 1)
    home.finish()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(read).result()
        cuvmm.free(pointer)
        threading.Timer(0.2, user.resume).start()
        cuvmm.trim()
        assert (user.fetched(), stat("reserved_bytes")) == ({1}, 0)


def test_threads_keep_their_data_under_a_tight_limit():
    def churn(value):
        stream, choices, live = Stream(), random.Random(value), []
        for _ in range(150):
            live.append(stream.filled(choices.randrange(MIB, 6 * MIB), value))
            if len(live) > 2:
                pointer = live.pop(choices.randrange(3))
                assert stream.values(pointer) == {value}
                cuvmm.free(pointer)

    cuvmm.set_limit(128 * MIB)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert stat("allocation") == 8


def test_a_forked_child_can_free_and_cannot_allocate():
    stream = Stream()
    pointer, pool = stream.filled(MIB, 1), cuvmm.Pool("graph")
    if (child := os.fork()) == 0:
        try:
            cuvmm.free(pointer)
            cuvmm.forget_stream(stream)
            pool.close()
            options = cuvmm.onnxruntime.provider_options
            for refused in lambda: cuvmm.allocate(1), cuvmm.trim, cuvmm.stats, options:
                with pytest.raises(cuvmm.Error, match="forked"):
                    refused()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert stream.values(pointer) == {1}


def test_a_graph_keeps_its_memory_until_its_pool_is_closed():
    stream, pool = Stream(), cuvmm.Pool("graph")
    with pool.capture(stream):
        stream.begin_capture()
        temporary, output = stream.filled(8 * MIB, 7), cuvmm.allocate(8 * MIB, stream=stream)
        stream.copy(output, temporary, 8 * MIB)
        cuvmm.free(temporary)
        graph = stream.end_capture()
    cuvmm.trim()
    sentinel = stream.filled(8 * MIB, 1)
    stream.launch(graph)
    assert (stream.values(output), stream.values(sentinel)) == ({7}, {1})

    pool.close()
    pool.close()
    assert cuvmm.trim() == 8 * MIB
    assert stream.values(output) == {7}
    with pytest.raises(cuvmm.InvalidArgumentError, match="no pool"), pool.capture(stream):
        pass


@pytest.mark.parametrize("occasion", [cuvmm.trim, lambda: cuvmm.allocate(16 * MIB)])
def test_an_abandoned_pool_comes_back_after_a_launch_on_an_unknown_stream(occasion):
    stream, unknown, pool = Stream(), Stream(), cuvmm.Pool("graph")
    cuvmm.set_limit(16 * MIB)
    with pool.capture(stream):
        stream.begin_capture()
        temporary = stream.filled(16 * MIB, 7)
        stream.fetch(temporary)
        cuvmm.free(temporary)
        graph = stream.end_capture()
    unknown.stall()
    unknown.launch(graph)
    pool.abandon()

    stream.begin_capture()
    assert cuvmm.trim() == 0
    stream.end_capture()
    threading.Timer(0.2, unknown.resume).start()
    occasion()
    assert (stream.fetched(), cuvmm.stats()["kept_bytes.current"]) == ({7}, 0)
    assert cuvmm.stats()["num_ooms"] == 0


def test_a_capture_with_no_pool_is_refused_and_survives():
    stream = Stream()
    pointer = stream.filled(MIB, 1)
    stream.begin_capture()
    stream.fill(pointer, MIB, 2)
    with pytest.raises(cuvmm.Error, match="a pool in C"):
        cuvmm.allocate(MIB, stream=stream)
    with pytest.raises(cuvmm.Error, match="can't be forgotten"):
        cuvmm.forget_stream(stream)
    stream.launch(stream.end_capture())
    assert stream.values(pointer) == {2}


@pytest.mark.stand_in
def test_each_device_has_its_own_allocator():
    with context(1):
        pointer = cuvmm.allocate(MIB)
    assert cuvmm.describe(pointer) == cuvmm.BlockInfo(device=1, size=MIB)
    assert cuvmm.describe(cuvmm.allocate(1)) == cuvmm.BlockInfo(device=0, size=1)
    with pytest.raises(cuvmm.InvalidArgumentError, match="primary context"):
        cuvmm.allocate(MIB, device=0, stream=Stream(1))
    cuvmm.free(pointer)
    assert (cuvmm.trim(device=0), cuvmm.trim()) == (0, 2 * MIB)


@pytest.mark.stand_in
@pytest.mark.parametrize("is_capturing", [False, True])
def test_a_stream_of_a_peer_holds_a_block_back(is_capturing):
    home, reader, pool = Stream(0), Stream(1), cuvmm.Pool("graph", device=1)
    pointer = home.filled(8 * MIB, 1)
    cuvmm.allow_peer(0, 1)
    reader.stall()
    reader.fetch(pointer)
    cuvmm.record_stream(pointer, reader, device=1)
    if is_capturing:
        with pool.capture(reader):
            cuvmm.free(pointer)
    else:
        cuvmm.free(pointer)
    home.filled(8 * MIB, 2)
    reader.resume()
    reader.finish()
    assert reader.fetched() == {1}
    assert home.filled(8 * MIB, 3) == pointer
