"""Named pools, sleep and sharing under PyTorch."""

import asyncio
import gc

import pytest

import cuvmm
from driver import MIB, stat
from pytorch import filled, holds, installed, keep_busy, load_kernels, torch


def held(pool):
    return pool.stats()["reserved_bytes.current"]


def test_a_pool_is_refused_where_pytorch_would_ignore_it():
    with pytest.raises(cuvmm.Error, match="install"), cuvmm.torch.use_pool(cuvmm.Pool("a")):
        pass


@installed
def test_a_model_and_its_graph_sleep_and_the_rest_goes_on():
    weights = cuvmm.Pool("weights")
    with cuvmm.torch.use_pool(weights), torch.no_grad():
        model = torch.nn.Linear(4096, 4096, device="cuda", dtype=torch.bfloat16)
        x = torch.randn(64, 4096, device="cuda", dtype=torch.bfloat16)
        model(x), x @ x.T
    assert weights.stats()["allocation.current"] == 3
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torch.no_grad():
        y = model(x).relu()
    graph.replay()
    expected, pools = y.cpu(), [weights, cuvmm.torch.pool_of(graph)]

    keep_busy(), y.zero_(), graph.replay()
    for pool in pools:
        pool.sleep()
    ones = torch.ones(512, 512, device="cuda", dtype=torch.bfloat16)
    assert holds(torch.nn.functional.linear(ones @ ones, ones, ones[0] * 0), 512**2)
    torch.cuda.empty_cache()
    assert [held(pool) for pool in pools] == [0, 0]
    for pool in pools:
        pool.wake()
    assert torch.equal(y.cpu(), expected)
    y.zero_(), graph.replay()
    assert torch.equal(y.cpu(), expected)


@installed
def test_a_task_that_sleeps_its_pool_leaves_another_tasks_tensors():
    async def work(pool, value):
        with cuvmm.torch.use_pool(pool), cuvmm.labelled(pool.name):
            await asyncio.sleep(0)
            tensor = filled(32 * MIB, value) + 1
            await asyncio.sleep(0)
            with pytest.raises(ZeroDivisionError):
                # This frees a tensor while the exception is on its way.
                _ = tensor + 1, 1 / 0
        return tensor

    async def both():
        return await asyncio.gather(*map(work, pools, (1, 2)))

    cuvmm.configure("history:100")
    pools = cuvmm.Pool("a"), cuvmm.Pool("b")
    tensors = asyncio.run(both())
    assert [pool.stats()["allocation.current"] for pool in pools] == [1, 1]
    pools[1].sleep("discard")
    assert holds(tensors[0], 2)


@installed
def test_a_graph_in_a_named_pool_outlives_the_pools_object():
    pool, graph, x = cuvmm.Pool("graphs"), torch.cuda.CUDAGraph(), filled(64 * MIB, 1)
    handle = cuvmm.torch.graph_pool_handle(pool)
    with torch.cuda.graph(graph, pool=handle):
        y = (x + 1) * 2
    assert held(pool) == held(cuvmm.torch.pool_of(graph)) >= 128 * MIB
    assert handle in {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}
    pool.close(), torch.cuda.empty_cache()
    sentinel = filled(128 * MIB, 9)
    graph.replay()
    assert (holds(y, 4), holds(sentinel, 9)) == (True, True)
    del graph, x, y, sentinel
    gc.collect(), torch.cuda.empty_cache()
    assert stat("reserved_bytes") == 0


@installed
def test_what_all_graphs_share_stays_out_of_a_pool_and_a_dead_graph_leaves_it():
    outer, pool, graph = cuvmm.Pool("outer"), cuvmm.Pool("a"), torch.cuda.CUDAGraph()
    outer.sleep()
    into = torch.cuda.graph(graph, pool=cuvmm.torch.graph_pool_handle(pool))
    with cuvmm.torch.use_pool(outer), cuvmm.torch.use_pool(pool), into:
        torch.rand(MIB, device="cuda")
    assert (pool.stats()["allocation.current"], held(pool) > 0) == (0, True)
    del graph, into
    gc.collect(), torch.cuda.empty_cache()
    assert held(pool) == 0


@installed
def test_a_pools_limit_raises_pytorchs_error_and_its_history_has_frames_after_a_sleep():
    pool = cuvmm.Pool("cache", limit=64 * MIB)
    torch.cuda.memory._record_memory_history(max_entries=100)
    with cuvmm.torch.use_pool(pool):
        tensor = filled(48 * MIB, 1)
        with pytest.raises(torch.OutOfMemoryError, match='the pool "cache"'):
            filled(48 * MIB, 2)
    before = torch.cuda.memory_allocated()
    pool.sleep()
    assert torch.cuda.memory_allocated() == before - 48 * MIB
    pool.wake()
    [segment] = torch.cuda.memory_snapshot(cuvmm.torch.graph_pool_handle(pool))
    assert "filled" in {frame["name"] for frame in segment["blocks"][0]["frames"]}
    assert holds(tensor, 1)


@installed
def test_an_import_is_a_tensor_and_an_array():
    cupy = pytest.importorskip("cupy")
    with cuvmm.torch.use_pool(cuvmm.Pool("shared", exportable=True, rdma="preferred")):
        tensor = torch.arange(MIB, device="cuda")
    export = cuvmm.Export(tensor.data_ptr())
    imports = [cuvmm.Import(export.description, export.descriptors) for _ in range(2)]
    alias = torch.as_tensor(imports.pop()).view(torch.int64)
    array = cupy.asarray(imports.pop()).view("int64")
    gc.collect(), torch.cuda.empty_cache()
    alias += 1
    assert alias.data_ptr() != tensor.data_ptr()
    assert (int(tensor[-1]), int(array[-1])) == (MIB, MIB)


@installed
def test_an_import_stays_mapped_for_a_recorded_stream_that_never_allocates():
    with cuvmm.torch.use_pool(cuvmm.Pool("shared", exportable=True)):
        tensor = filled(MIB, 1)
    export, side, copied = cuvmm.Export(tensor.data_ptr()), torch.cuda.Stream(), filled(MIB, 0)
    alias = torch.as_tensor(cuvmm.Import(export.description, export.descriptors))
    load_kernels(), alias.record_stream(side)
    with torch.cuda.stream(side):
        keep_busy(), copied.copy_(alias)
    del alias
    side.synchronize()
    assert holds(copied, 1)
