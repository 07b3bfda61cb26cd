"""torch.cuda.MemPool, and what PyTorch's own allocator still serves."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuvmm
from conftest import build_library
from driver import MIB, context, library, stat
from pytorch import capture, copied, empty, kept, on_any_driver, pool_id, torch, values


@pytest.fixture(scope="module")
def own_allocator(tmp_path_factory):
    return build_library("own_allocator.cpp", tmp_path_factory.mktemp("own") / "libown.so")


def pool_with(own_allocator, **options):
    """The pool, and a function that gives the bytes that its allocator has out."""
    loaded = ctypes.CDLL(str(own_allocator))
    loaded.use(library().cuMemAlloc_v2, library().cuMemFree_v2)
    allocator = torch.cuda.CUDAPluggableAllocator(str(own_allocator), "allocate", "release")
    pool = torch.cuda.MemPool(allocator.allocator(), **options)
    return pool, lambda _keeps=allocator: ctypes.c_size_t.in_dll(loaded, "bytes").value


def is_cuvmms(tensor):
    try:
        return cuvmm.describe(tensor.data_ptr()).size == tensor.nbytes
    except cuvmm.InvalidArgumentError:
        return False


@on_any_driver
def test_the_innermost_pool_takes_this_threads_tensors():
    outer, inner = torch.cuda.MemPool(), torch.cuda.MemPool()
    with ThreadPoolExecutor(1) as thread, torch.cuda.use_mem_pool(outer):
        with torch.cuda.use_mem_pool(inner):
            first = empty(MIB)
            assert (outer.use_count(), inner.use_count()) == (2, 2)
        tensors = first, empty(MIB), thread.submit(empty, MIB).result()
    assert list(map(pool_id, tensors)) == [inner.id, outer.id, (0, 0)]
    assert all(map(is_cuvmms, tensors))
    assert (outer.use_count(), len(outer.snapshot())) == (1, 1)


@on_any_driver
def test_a_pool_keeps_its_free_memory_until_it_ends_and_its_tensors_outlast_it():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        survivor, address = copied(8 * MIB, 3), empty(64 * MIB).data_ptr()
        assert kept() == 72 * MIB
        assert empty(64 * MIB).data_ptr() == address
    del pool
    assert (stat("reserved_bytes"), kept(), values(survivor)) == (8 * MIB, 0, {3})


@on_any_driver
@pytest.mark.parametrize("is_own", [False, True])
def test_only_a_pool_that_allows_it_serves_others_that_run_out(is_own, own_allocator):
    cuvmm.set_limit(128 * MIB)
    for use_on_oom in False, True:
        options = {"use_on_oom": use_on_oom}
        pool = pool_with(own_allocator, **options)[0] if is_own else torch.cuda.MemPool(**options)
        with context(), torch.cuda.use_mem_pool(pool):
            empty(96 * MIB)
        wall = empty((96 if is_own else 16) * MIB)
        if use_on_oom:
            assert values(copied(64 * MIB, 5)) == {5}
        else:
            with pytest.raises(torch.OutOfMemoryError):
                empty(64 * MIB)
        del pool, wall


@on_any_driver
def test_a_pool_with_the_callers_allocator_gets_its_memory_there(own_allocator):
    torch.cuda.memory._record_memory_history(stacks="python")
    pool, taken = pool_with(own_allocator)
    ordinary = empty(MIB)
    with torch.cuda.use_mem_pool(pool):
        tensor = copied(32 * MIB, 7)
    tensor.record_stream(torch.cuda.Stream())
    assert (taken(), is_cuvmms(tensor), pool_id(tensor)) == (32 * MIB, False, pool.id)
    assert (torch.cuda.memory_allocated(), values(tensor.clone())) == (33 * MIB, {7})
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    addresses = [entry["addr"] for entry in trace if entry["action"] == "alloc"]
    assert addresses[:2] == [ordinary.data_ptr(), tensor.data_ptr()]
    del tensor, pool
    torch.cuda.empty_cache()
    assert (taken(), torch.cuda.memory_reserved()) == (0, 2 * MIB)


@on_any_driver
def test_a_pool_with_no_split_gives_no_part_of_a_segment():
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        tensors = [empty(4 * MIB) for _ in range(3)]
    assert {it["address"] for it in pool.snapshot()} == {it.data_ptr() for it in tensors}


@on_any_driver
@pytest.mark.parametrize("is_own", [False, True])
def test_a_graph_can_be_captured_into_a_pool_that_also_has_ordinary_tensors(is_own, own_allocator):
    pool = pool_with(own_allocator)[0] if is_own else torch.cuda.MemPool()
    source = copied(16 * MIB, 1)
    graph, result = capture(lambda: source.clone().clone(), pool=pool.id)
    with torch.cuda.use_mem_pool(pool):
        bystander = copied(16 * MIB, 9)
    assert pool_id(result) == pool_id(bystander) == pool.id
    del pool
    torch.cuda.empty_cache()
    graph.replay()
    assert (values(result), values(bystander)) == ({1}, {9})


@on_any_driver
@pytest.mark.parametrize("is_own", [False, True])
def test_a_pool_in_a_capture_keeps_its_tensors_from_the_other_graphs(is_own, own_allocator):
    def in_the_pool():
        with torch.cuda.use_mem_pool(pool):
            return other.clone()

    pool = pool_with(own_allocator)[0] if is_own else torch.cuda.MemPool()
    source, other = copied(16 * MIB, 1), copied(16 * MIB, 2)
    first, _ = capture(lambda: source.copy_(source.clone()), capture_error_mode="relaxed")
    second, result = capture(in_the_pool, pool=first.pool(), capture_error_mode="relaxed")
    second.replay()
    first.replay()
    assert (pool_id(result), values(result)) == (pool.id, {2})


@on_any_driver
def test_a_tensor_of_the_callers_allocator_can_be_freed_in_a_capture(own_allocator):
    pool, stream = pool_with(own_allocator)[0], torch.cuda.Stream()
    with torch.cuda.use_mem_pool(pool):
        tensors = [empty(MIB)]
    tensors[0].record_stream(stream)
    capture(lambda: (tensors.pop().clone(), None)[1], stream=stream)
    with torch.cuda.use_mem_pool(pool):
        assert values(copied(MIB, 4)) == {4}


@on_any_driver
def test_with_caching_off_each_tensor_goes_straight_to_the_driver():
    before = copied(32 * MIB, 1)
    torch.cuda.caching_allocator_enable(False)
    free = torch.cuda.mem_get_info()[0]
    during, raw = before.clone(), torch.cuda.caching_allocator_alloc(32 * MIB)
    assert (is_cuvmms(during), free - torch.cuda.mem_get_info()[0]) == (False, 64 * MIB)
    del before
    torch.cuda.caching_allocator_enable(True)
    assert (torch.cuda.memory_allocated(), values(during)) == (0, {1})
    torch.cuda.caching_allocator_delete(raw)
    del during
    gc.collect()
    assert torch.cuda.mem_get_info()[0] == free
    assert is_cuvmms(empty(1))


@pytest.mark.stand_in
@on_any_driver
def test_the_two_allocators_give_way_to_each_other():
    pool = torch.cuda.MemPool(no_split=True)
    empty(800 * MIB)
    with torch.cuda.use_mem_pool(pool):
        tensor = empty(800 * MIB)
    del pool, tensor
    assert is_cuvmms(empty(800 * MIB))
