"""CUDA graphs under PyTorch."""

import copy
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuvmm
from driver import MIB, stat
from pytorch import (
    capture,
    filled,
    holds,
    installed,
    keep_busy,
    kept,
    load_kernels,
    small_model,
    torch,
    trained,
)


@installed
def test_a_graph_keeps_its_memory_through_trims_and_moves():
    x = filled(64 * MIB, 1)
    graph, y = capture(lambda: (x + 1) * 2)
    [segment] = [
        it for it in torch.cuda.memory_snapshot(graph.pool()) if it["total_size"] > 2 * MIB
    ]
    assert (segment["segment_pool_id"], segment["total_size"]) == (graph.pool(), 128 * MIB)

    torch.cuda.empty_cache()
    sentinels = [filled(128 * MIB, 9) for _ in range(8)][::2]
    sentinels.append(filled(512 * MIB, 9))
    assert cuvmm.stats()["chunks.moved"] > 0
    x.fill_(3)
    graph.replay()
    assert holds(y, 8)
    assert all(holds(sentinel, 9) for sentinel in sentinels)

    del graph
    assert kept() == 0
    assert holds(y, 8)


@installed
def test_a_shared_pool_lasts_until_its_last_graph_has_gone():
    x, pool = filled(64 * MIB, 1), torch.cuda.graph_pool_handle()
    graphs = [capture(lambda: x.copy_(x + 1), pool=pool)[0] for _ in range(5)]
    assert kept() == 64 * MIB
    for _ in range(5):
        assert kept() == 64 * MIB
        graphs.pop().replay()
    assert holds(x, 6)
    assert kept() == 0


@installed
def test_a_graph_can_die_with_a_replay_queued_on_a_stream_that_never_allocated():
    load_kernels()
    x = filled(64 * MIB, 1)
    graph, _ = capture(lambda: x.copy_(x + 1))
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        graph.replay()
        done = torch.cuda.current_stream().record_event()
    del graph
    assert not done.query()
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    assert holds(x, 2)


@installed
def test_another_host_gets_the_memory_of_a_dead_graph():
    cuvmm.set_limit(300 * MIB)
    capture(lambda: filled(256 * MIB, 1))[0].replay()
    assert cuvmm.allocate(256 * MIB) != 0


@installed
def test_a_capture_that_fails_gives_its_memory_back():
    x = filled(64 * MIB, 1)
    with ThreadPoolExecutor(1) as thread, pytest.raises(RuntimeError, match="captur"):
        thread.submit(capture, lambda: (x + 1).sum().item()).result()
    gc.collect()
    assert kept() == 0
    assert stat("reserved_bytes") <= 66 * MIB
    assert holds(x + 1, 2)


@installed
def test_forked_streams_and_frees_in_a_capture():
    def work():
        main, early = torch.cuda.current_stream(), x + 1
        side.wait_stream(main)
        with torch.cuda.stream(side):
            far = early * 2
        early.record_stream(side)
        del early
        near = x + 5
        main.wait_stream(side)
        return far + near

    x, side = filled(64 * MIB, 1), torch.cuda.Stream()
    graph, y = capture(work)
    graph.replay()
    assert holds(y, 10)


@installed
def test_captures_survive_a_thread_that_allocates_frees_and_trims():
    def churn():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not is_done.is_set():
                rounds.append(torch.empty(len(rounds) % 7 * 9 * MIB + 1, device="cuda").numel())
                cuvmm.trim()

    x, is_done, rounds = filled(MIB, 0), threading.Event(), []
    thread = threading.Thread(target=churn)
    thread.start()
    for _ in range(200):
        capture(lambda: x.copy_(x + 1))[0].replay()
    assert thread.is_alive()
    is_done.set()
    thread.join()
    assert holds(x, 200)
    assert len(rounds) > 20


@installed
def test_graphed_training_matches_eager_training():
    eager, batches = small_model(), torch.randn(5, 64, 512, device="cuda")
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (batches[0].clone(),))
    torch.testing.assert_close(trained(graphed, batches), trained(eager, batches))
