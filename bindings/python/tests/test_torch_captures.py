"""Graph trees, conditional nodes, and captures that PyTorch did not begin."""

import contextlib
import copy
import ctypes
import time

import pytest

import cuvmm
from driver import MIB, Stream, call, context, made_by
from pytorch import (
    capture,
    copied,
    empty,
    installed,
    kept,
    on_any_driver,
    pool_id,
    small_model,
    torch,
    trained,
    values,
)

core = torch._C


@contextlib.contextmanager
def routed_to(pool):
    core._cuda_beginAllocateCurrentThreadToPool(0, pool)
    yield
    core._cuda_endAllocateToPool(0, pool)
    core._cuda_releasePool(0, pool)


def capture_with_the_driver(stream, work):
    """The executable, and what `work` gave."""
    graph = ctypes.c_void_p()
    with context(), torch.cuda.stream(stream):
        call("cuStreamBeginCapture_v2", stream.cuda_stream, 0)
        result = work()
        call("cuStreamEndCapture", stream.cuda_stream, ctypes.byref(graph))
        executable = made_by("cuGraphInstantiateWithFlags", graph, 0)
        call("cuGraphDestroy", graph)
    return executable, result


def launch(executable):
    with context():
        call("cuGraphLaunch", executable, 0)


@on_any_driver
def test_only_the_first_capture_into_a_pool_empties_the_cache():
    def cached_after(**options):
        empty(200 * MIB)
        graphs.append(capture(source.clone, **options))
        return torch.cuda.memory_reserved() >= 200 * MIB

    source, graphs, pool = copied(MIB, 1), [], torch.cuda.graph_pool_handle()
    assert [cached_after(pool=pool), cached_after(pool=pool), cached_after()] == [
        False,
        True,
        False,
    ]
    empty(200 * MIB)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 200 * MIB


@on_any_driver
def test_a_checkpoint_brings_back_dead_outputs_and_ends_later_ones():
    source = copied(16 * MIB, 1)
    first, outputs = capture(lambda: [source.clone(), source.clone()])
    pool, addresses = first.pool(), [it.data_ptr() for it in outputs]
    checkpoint = core._cuda_getCheckpointState(0, pool)
    del outputs
    _second, stale = capture(lambda: empty(24 * MIB), pool=pool)
    assert core._cuda_checkPoolLiveAllocations(0, pool, {stale.data_ptr()})

    revived = core._construct_storage_from_data_pointer(addresses[1], source.device, 16 * MIB)
    core._cuda_setCheckpointPoolState(
        0, checkpoint, [stale.untyped_storage()._cdata], [revived._cdata]
    )
    del stale
    assert core._cuda_checkPoolLiveAllocations(0, pool, set(addresses))
    assert not core._cuda_checkPoolLiveAllocations(0, pool, {addresses[0], 0})
    core._cuda_cudaCachingAllocator_raw_delete(addresses[0])

    other = copied(16 * MIB, 2)
    third, result = capture(other.clone, pool=pool)
    first.replay()
    third.replay()
    assert (values(empty(0).set_(revived)), result.data_ptr()) == ({1}, addresses[0])
    del revived, result
    assert core._cuda_checkPoolLiveAllocations(0, pool, set())


@on_any_driver
def test_a_warm_up_and_the_graphs_of_its_pool_use_the_same_memory():
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    graphs = [capture(lambda: empty(1).numel(), pool=pool, stream=stream)]
    for _ in range(3):
        with torch.cuda.stream(stream), routed_to(pool):
            output = empty(200 * MIB)
        assert core._cuda_checkPoolLiveAllocations(0, pool, {output.data_ptr()})
        del output
        graphs.append(capture(lambda: empty(200 * MIB).numel(), pool=pool, stream=stream))
    assert torch.cuda.max_memory_reserved() <= 204 * MIB
    del graphs
    assert kept() == 0


@on_any_driver
def test_the_input_of_a_graph_tree_stays_mapped_when_it_is_also_an_output(stand_in):
    from torch._inductor.cudagraph_trees import cudagraphify_impl

    def work(inputs):
        source = inputs.pop()
        return source, source.clone()

    options = {"device_index": 0, "is_backward": False, "is_inference": True}
    graphed = cudagraphify_impl(work, [copied(38 * MIB, 0)], (), stack_traces=[None] * 2, **options)
    for value in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        same, copy_of_it = map(values, graphed([copied(38 * MIB, value)]))
        # A kernel copies the input in.
        assert same == copy_of_it == (same if stand_in else {value})
        torch.cuda.empty_cache()
    assert 76 * MIB <= kept() <= 88 * MIB


@on_any_driver
def test_a_capture_that_pytorch_did_not_begin_keeps_its_memory_as_long_as_its_graph():
    source, stream = copied(16 * MIB, 1), torch.cuda.Stream()
    torch.cuda.synchronize()
    made = [capture_with_the_driver(stream, lambda: source.clone().clone()) for _ in range(2)]
    assert kept() == 64 * MIB
    bystander = copied(64 * MIB, 9)
    for executable, result in made:
        launch(executable)
        assert (values(result), values(bystander)) == ({1}, {9})
        with context():
            call("cuGraphExecDestroy", executable)
    deadline = time.monotonic() + 10
    while kept() > 0:
        assert time.monotonic() < deadline
    assert values(made[0][1]) == {1}


@on_any_driver
@pytest.mark.filterwarnings("ignore:cuvmm may record")
def test_such_a_capture_goes_into_the_pool_in_use_and_its_stream_can_then_be_forgotten():
    source, pool, own = copied(16 * MIB, 1), torch.cuda.MemPool(), Stream()
    torch.cuda.synchronize()
    with torch.cuda.use_mem_pool(pool):
        stream = torch.cuda.ExternalStream(own.handle)
        executable, result = capture_with_the_driver(stream, lambda: source.clone().clone())
        cuvmm.forget_stream(own)
        own.destroy()
    torch.cuda.empty_cache()
    launch(executable)
    assert (pool_id(result), values(result)) == (pool.id, {1})


@on_any_driver
@pytest.mark.filterwarnings("error")
def test_the_stream_of_a_body_can_be_destroyed_without_notice():
    """The calls are those that PyTorch makes for a conditional node, from 2.12."""

    def reroute():
        core._cuda_endAllocateToPool(0, pool)
        core._cuda_beginAllocateCurrentThreadToPool(0, pool)
        core._cuda_releasePool(0, pool)

    def in_a_body():
        source.record_stream(torch.cuda.current_stream())
        return empty(16 * MIB)

    def work():
        address, body = empty(16 * MIB).data_ptr(), Stream(handle=made_by("cuStreamCreate", 1))
        reroute()
        _, inside = capture_with_the_driver(torch.cuda.ExternalStream(body.handle), in_a_body)
        body.destroy()
        reroute()
        return [address, inside.data_ptr(), source.clone().data_ptr()]

    source, pool = copied(16 * MIB, 1), torch.cuda.graph_pool_handle()
    graph, (before, inside, after) = capture(work, pool=pool, capture_error_mode="relaxed")
    assert before == inside != after
    del graph
    assert kept() == 0


@pytest.mark.skipif(
    not hasattr(torch.cuda.CUDAGraph, "begin_capture_to_if_node"), reason="needs PyTorch 2.12"
)
@on_any_driver
@pytest.mark.filterwarnings("error")
def test_conditional_nodes_allocate_from_their_graphs_pool():
    graph, is_true = torch.cuda.CUDAGraph(), torch.tensor(True).cuda()
    source, results = copied(16 * MIB, 1), []
    with torch.cuda.graph(graph):
        for _ in range(2):
            graph.begin_capture_to_if_node(is_true)
            results.append(source.clone().clone())
        for _ in range(2):
            graph.end_capture_to_conditional_node()
            results.append(results[-1].clone())
    torch.cuda.empty_cache()
    graph.replay()
    assert [(pool_id(it), values(it)) for it in results] == [(graph.pool(), {1})] * 4


@installed
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_compiled_training_with_graphs_matches_eager_training(mode):
    from torch._inductor.cudagraph_trees import get_manager

    eager = small_model()
    compiled = torch.compile(copy.deepcopy(eager), mode=mode, dynamic=False)
    batches = [torch.randn(rows, 512, device="cuda") for rows in [64, 64, 64, 32] * 3]
    expected = trained(eager, batches)
    torch.testing.assert_close(trained(compiled, batches), expected, atol=1e-3, rtol=0)
    assert get_manager(0, create_if_none_exists=False).roots


@installed
def test_a_graph_tree_branches_while_an_earlier_output_is_live():
    from torch._inductor.cudagraph_trees import get_manager

    @torch.compile(mode="reduce-overhead")
    def branching(x):
        y = x * 2
        return y + 1 if y.sum() > 0 else y * y

    for sign in [1, 1, 1, -1, -1, -1] * 2:
        torch.compiler.cudagraph_mark_step_begin()
        result = branching(torch.full((MIB,), float(sign), device="cuda"))
        assert values(result) == {3 if sign > 0 else 4}
    assert get_manager(0, create_if_none_exists=False).debug_checkpointing_counter > 0
