"""Named pools and their sleep, through the C interface."""

import asyncio
import copy
import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuvmm
from conftest import build_library
from driver import MIB, Stream, stat


def held(pool):
    return pool.stats()["reserved_bytes.current"]


def test_the_latest_pool_takes_this_threads_allocations():
    outer, inner = cuvmm.Pool("outer"), cuvmm.Pool("inner")
    with outer.use():
        with inner.use():
            cuvmm.allocate(1000)
        cuvmm.allocate(2000)
        ThreadPoolExecutor().submit(cuvmm.allocate, 4000).result()
    cuvmm.allocate(8000)
    assert [it.stats()["requested_bytes.current"] for it in (inner, outer)] == [1000, 2000]
    assert stat("requested_bytes") == 15000
    names = {segment.get("pool_name") for segment in cuvmm.snapshot()["segments"]}
    assert names == {"inner", "outer", None}


@pytest.mark.parametrize("ends_elsewhere", [False, True])
def test_a_use_that_ends_out_of_turn_ends_no_other(ends_elsewhere):
    def suspended():
        with first.use():
            yield

    first, second = cuvmm.Pool("a"), cuvmm.Pool("b")
    next(generator := suspended())
    with second.use():
        ThreadPoolExecutor().submit(
            generator.close
        ).result() if ends_elsewhere else generator.close()
        cuvmm.allocate(1000)
    cuvmm.allocate(2000)
    assert [it.stats()["requested_bytes.current"] for it in (first, second)] == [0, 1000]


def test_tasks_that_take_turns_keep_their_own_pools_and_labels():
    cuvmm.configure("history:100")
    pools = {name: cuvmm.Pool(name) for name in ("thread", "a", "b")}

    async def allocate(size):
        for _ in range(2):
            await asyncio.sleep(0)
            cuvmm.allocate(size)

    async def task(name, size, turns):
        with pools[name].use(), cuvmm.labelled(name):
            await asyncio.gather(*(allocate(size) for _ in range(turns)))
            await allocate(size)
        await allocate(size + 1)

    async def main():
        await asyncio.gather(task("a", 1000, 0), task("b", 2000, 2), allocate(3000))

    with pools["thread"].use(), cuvmm.labelled("thread"):
        asyncio.run(main())
    found = {
        (block["requested_size"], segment["pool_name"], block["frames"][0]["name"])
        for segment in cuvmm.snapshot()["segments"]
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }
    others = {(size, "thread", "thread") for size in (1001, 2001, 3000)}
    assert found == {(1000, "a", "a"), (2000, "b", "b"), *others}


def test_a_label_that_ends_out_of_turn_ends_no_other():
    def suspended():
        with cuvmm.labelled("first"):
            yield

    cuvmm.configure("history:100")
    next(generator := suspended())
    with cuvmm.labelled("second"):
        generator.close()
        cuvmm.allocate(1000)
    assert cuvmm.snapshot()["device_traces"][0][-1]["frames"][0]["name"] == "second"


@pytest.mark.stand_in
@pytest.mark.parametrize(("register", "warnings"), [("1", 1), ("0", 0)])
def test_a_sleep_that_nccls_graphs_may_not_survive_gets_a_warning(
    register, warnings, tmp_path, capfd
):
    os.environ["NCCL_GRAPH_REGISTER"] = register
    stream, pool, graphs = Stream(), cuvmm.Pool("a", exportable=True), cuvmm.Pool("b")
    ctypes.CDLL(build_library(os.devnull, tmp_path / "libnccl.so.2", "-xc++"))
    pool.sleep(), pool.wake()
    with graphs.capture(stream):
        stream.begin_capture(), stream.end_capture()
    graphs.sleep()
    assert capfd.readouterr().err == ""
    pool.sleep()
    assert capfd.readouterr().err.count("NCCL_GRAPH_REGISTER=0") == warnings


@pytest.mark.stand_in
def test_a_pool_takes_only_the_allocations_of_its_device():
    first, second = cuvmm.Pool("a"), cuvmm.Pool("b", device=1)
    with first.use(), second.use():
        cuvmm.allocate(1000, device=0), cuvmm.allocate(2000, device=1)
    figures = [(it.device, it.stats()["requested_bytes.current"]) for it in (first, second)]
    assert figures == [(0, 1000), (1, 2000)]


def test_a_limit_and_keeping_in_place_hold_until_the_pool_is_collected():
    pool = cuvmm.Pool("cache", keep_in_place=True, limit=64 * MIB)
    with pool.use():
        cuvmm.free(cuvmm.allocate(64 * MIB))
        with pytest.raises(cuvmm.OutOfMemoryError, match='"cache" holds 64'):
            cuvmm.allocate(65 * MIB)
        assert (cuvmm.trim(), pool.trim()) == (0, 64 * MIB)
        cuvmm.free(cuvmm.allocate(64 * MIB))
    del pool
    assert cuvmm.trim() == 64 * MIB


def test_blocks_and_a_graph_come_through_a_sleep():
    stream, weights, graphs = Stream(), cuvmm.Pool("weights"), cuvmm.Pool("graphs")
    with weights.use():
        source, freed = stream.filled(32 * MIB, 7), stream.filled(32 * MIB, 8)
        with graphs.capture(stream):
            stream.begin_capture()
            output = cuvmm.allocate(MIB, stream=stream)
            stream.copy(output, source, MIB)
            graph = stream.end_capture()
    assert (held(weights), held(graphs)) == (64 * MIB, 2 * MIB)

    weights.sleep(), weights.sleep(), graphs.sleep("discard")
    assert (weights.is_asleep, stat("reserved_bytes")) == (True, 0)
    with pytest.raises(cuvmm.Error, match='"weights" is asleep'), weights.use():
        cuvmm.allocate(1)
    cuvmm.free(freed)
    weights.wake(), weights.wake(), graphs.wake()
    stream.launch(graph)
    assert (stream.values(output), stream.values(source + 31 * MIB)) == ({7}, {7})
    assert (held(weights), weights.release_host_memory()) == (32 * MIB, 64 * MIB)


def test_a_waking_that_does_not_fit_can_be_tried_again():
    stream, pool = Stream(), cuvmm.Pool("a")
    cuvmm.set_limit(100 * MIB)
    with pool.use():
        pointer = stream.filled(60 * MIB, 1)
    pool.sleep()
    rival = stream.filled(60 * MIB, 2)
    with pytest.raises(cuvmm.OutOfMemoryError):
        pool.wake()
    cuvmm.free(rival)
    pool.wake()
    assert stream.values(pointer) == {1}


@pytest.mark.parametrize("device", [0, pytest.param(1, marks=pytest.mark.stand_in)])
def test_a_sleep_waits_for_the_work_of_other_streams(device):
    home, writer, pool = Stream(), Stream(device), cuvmm.Pool("a")
    with pool.use():
        pointer = home.filled(MIB, 1)
    home.finish()
    if device != 0:
        cuvmm.allow_peer(0, device), cuvmm.record_stream(pointer, writer, device=device)
    writer.stall(), writer.fill(pointer, MIB, 2)
    threading.Timer(0.2, writer.resume).start()
    pool.sleep(), pool.wake()
    assert home.values(pointer) == {2}


def test_a_sleep_is_refused_in_a_capture_and_closing_a_pool_breaks_none():
    stream, pool, graphs = Stream(), cuvmm.Pool("a"), cuvmm.Pool("graphs")
    with pool.use():
        pointer = stream.filled(MIB, 1)
    pool.sleep(), pool.wake()
    with graphs.capture(stream):
        stream.begin_capture()
        with pytest.raises(cuvmm.Error, match="no pool can fall asleep"):
            pool.sleep()
        pool.close()
        stream.fill(pointer, MIB, 2)
        graph = stream.end_capture()
    stream.launch(graph)
    assert stream.values(pointer) == {2}


@pytest.mark.stand_in
def test_rdma_is_an_error_only_where_it_is_required():
    assert not cuvmm.Pool("a", rdma="preferred").is_rdma_capable
    with pytest.raises(cuvmm.Error, match="device 0 doesn't support an RDMA-capable pool"):
        cuvmm.Pool("a", rdma="required")


@pytest.mark.gpu
def test_the_fallback_says_what_it_cannot_do(monkeypatch):
    monkeypatch.setenv("CUVMM_CONF", "backend:fallback")
    for call in cuvmm.Pool("a").sleep, lambda: cuvmm.Pool("a", exportable=True):
        with pytest.raises(cuvmm.Error, match="needs virtual memory management"):
            call()


def test_bad_arguments_are_named():
    pool, closed = cuvmm.Pool("a"), cuvmm.Pool("b")
    closed.close(), closed.close()
    for call, error, words in [
        (lambda: cuvmm.Pool(0), TypeError, "name must be a str"),
        (lambda: cuvmm.Pool(""), ValueError, "a name of 1 to 256 bytes"),
        (lambda: cuvmm.Pool("a", rdma=True), ValueError, "rdma must be None or 'required'"),
        (lambda: cuvmm.Pool("a", limit=-1), ValueError, "a limit must be from 0"),
        (lambda: pool.sleep([]), ValueError, "contents must be 'save' or 'discard'"),
        (lambda: copy.copy(pool), TypeError, "can't be copied"),
        (closed.wake, ValueError, "it has been closed"),
    ]:
        with pytest.raises(error, match=words):
            call()
