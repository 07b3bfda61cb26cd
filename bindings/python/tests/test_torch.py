"""Tensors, streams, statistics and snapshots under PyTorch."""

import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cuvmm
from driver import MIB, Stream, made_by, stat
from pytorch import empty, filled, holds, installed, keep_busy, load_kernels, on_any_driver, torch


@installed
def test_the_statistics_follow_the_tensors():
    kept = filled(3 * MIB + 1, 1)
    filled(100 * MIB, 2)
    assert cuvmm.describe(kept.data_ptr()) == cuvmm.BlockInfo(device=0, size=3 * MIB + 1)
    assert torch.empty(0, device="cuda").data_ptr() == 0
    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated() == 3 * MIB + 512
    assert torch.cuda.max_memory_allocated() == 103 * MIB + 512
    theirs, ours = torch.cuda.memory_stats(), cuvmm.stats()
    assert len(shared := theirs.keys() & ours.keys()) == 9 * 12 + 4
    assert all(theirs[name] == ours[name] for name in shared)
    assert "Allocated memory" in torch.cuda.memory_summary()

    free_before = torch.cuda.mem_get_info()[0]
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] - free_before == 100 * MIB
    assert torch.cuda.max_memory_reserved() == 104 * MIB
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert torch.cuda.max_memory_reserved() == torch.cuda.memory_reserved() == 4 * MIB
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == 0


@installed
def test_a_first_tensor_makes_the_context_current():
    def context_after_a_tensor():
        torch.empty(1, device="cuda")
        return made_by("cuCtxGetCurrent")

    with ThreadPoolExecutor(1) as thread:
        contexts = {context_after_a_tensor(), thread.submit(context_after_a_tensor).result()}
    assert contexts == {made_by("cuDevicePrimaryCtxRetain", 0)}


@installed
def test_a_fraction_is_a_limit_and_running_out_can_be_caught():
    total, heard = torch.cuda.mem_get_info()[1], []
    torch.cuda.set_per_process_memory_fraction(0.01)
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: heard.append(figures[:3]))
    assert torch.cuda.get_per_process_memory_fraction() == 0.01
    kept = filled(total // 150, 1)
    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)CUDA out of memory\..*limit"):
        filled(total // 150, 2)
    assert heard == [(0, total // 150, total)]
    assert torch.cuda.memory_stats()["num_ooms"] == 1

    torch.cuda.set_per_process_memory_fraction(1.0)
    with pytest.raises(torch.OutOfMemoryError):
        filled(total, 2)
    assert holds(filled(total // 150, 2) - kept, 1)


@on_any_driver
def test_the_error_for_running_out_starts_in_pytorchs_words():
    words = r"^CUDA out of memory\. Tried to allocate 1024\.00 GiB\. GPU 0 has a total capacity of "
    with pytest.raises(torch.OutOfMemoryError, match=words + r"\S+ .iB of which \S+ .iB is free\."):
        empty(1 << 40)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate more than 1EB memory"):
        empty(1 << 62)


@on_any_driver
def test_the_error_names_the_functions_that_have_allocated_the_most():
    torch.cuda.memory._record_memory_history()
    kept = [empty(4 * MIB), empty(4 * MIB), torch.nn.Linear(1024, 512, bias=False).cuda()]
    with pytest.raises(torch.OutOfMemoryError) as caught:
        empty(1 << 40)
    groups = str(caught.value).split("live blocks are:\n")[1].splitlines()
    assert re.search(r"8.00 MiB  2 blocks from 'empty' at .*pytorch.py:", groups[0])
    assert f"{kept[2].weight.nbytes / MIB:.2f} MiB  1 block from 'test_the_error_names" in groups[1]


@on_any_driver
@pytest.mark.parametrize("context", ["alloc", "all"])
def test_a_snapshot_has_the_stack_of_empty_cache(context):
    torch.cuda.memory._record_memory_history(context=context, stacks="python", max_entries=4)
    empty(MIB)
    for _ in range(10):
        torch.cuda.empty_cache()
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    frames = {it["action"]: [frame["name"] for frame in it.get("frames", [])] for it in trace}
    assert frames["segment_unmap"][:1] == ["empty_cache"] * (context == "all")
    assert frames["alloc"][0] == "empty"


@installed
def test_a_recorded_stream_holds_a_tensor_back():
    load_kernels()
    side, source = torch.cuda.Stream(), filled(64 * MIB, 1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        keep_busy()
        result = source + 1
    for stream in side, side, torch.cuda.current_stream():
        source.record_stream(stream)
    del source
    filled(64 * MIB, 7)
    assert not side.query()
    side.synchronize()
    assert holds(result, 2)


@installed
@pytest.mark.parametrize("next_use", ["another stream", "a move", "empty_cache"])
def test_a_tensor_of_an_idle_stream_need_not_be_recorded(next_use):
    load_kernels()
    with torch.cuda.stream(torch.cuda.Stream()):
        source, _wall = filled(256 * MIB, 1), filled(256 * MIB, 0)
    torch.cuda.synchronize()
    keep_busy()
    result = source + 1
    del source
    assert not torch.cuda.current_stream().query()
    if next_use == "empty_cache":
        torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        filled(512 * MIB if next_use == "a move" else 256 * MIB, 7)
    assert holds(result, 2)


@installed
def test_an_external_stream_gets_a_warning_and_can_be_forgotten():
    stream = Stream()
    external = torch.cuda.ExternalStream(stream.handle)
    with pytest.warns(UserWarning, match="forget_stream"), torch.cuda.stream(external):
        made_there = filled(64 * MIB, 1)
    external.synchronize()
    cuvmm.forget_stream(external)
    stream.destroy()
    assert holds(made_there, 1)
    del made_there
    torch.cuda.empty_cache()
    assert stat("reserved_bytes") == 0


@installed
def test_raw_pointers_and_copies():
    pointer = torch.cuda.caching_allocator_alloc(MIB, stream=torch.cuda.Stream())
    torch.cuda.caching_allocator_delete(pointer)
    with pytest.raises(RuntimeError, match="not the start of a live block"):
        torch.cuda.caching_allocator_delete(pointer)
    numbers = torch.arange(16 * MIB).view(4096, -1)
    assert torch.equal(numbers.pin_memory().cuda(non_blocking=True).clone().t().cpu(), numbers.t())


@on_any_driver
def test_a_snapshot_has_the_blocks_the_history_and_the_python_frames(tmp_path):
    def frames(entry):
        return [frame["name"] for frame in entry.get("frames", [])][:2]

    def make():
        return empty(5 * MIB)

    torch.cuda.memory._record_memory_history(stacks="python", max_entries=6)
    torch.cuda.memory._set_memory_metadata("first")
    kept = make()
    for _ in range(10):
        freed = make().data_ptr()
    with pytest.raises(torch.OutOfMemoryError):
        empty(1 << 50)
    torch.cuda.memory._dump_snapshot(tmp_path / "dump.pickle")

    snapshot = pickle.loads((tmp_path / "dump.pickle").read_bytes())
    [segment], trace = snapshot["segments"], snapshot["device_traces"][0]
    assert (segment["total_size"], segment["allocated_size"]) == (6 * MIB, 5 * MIB)
    first = segment["blocks"][0]
    assert (first["address"], frames(first)) == (kept.data_ptr(), ["empty", "make"])
    actions = ["free_completed", "alloc", "free_requested", "free_completed"]
    assert [entry["action"] for entry in trace] == [*actions, "segment_unmap", "oom"]
    assert (trace[1]["addr"], frames(trace[1])) == (freed, ["empty", "make"])
    assert trace[1]["user_metadata"] == "first"
    assert frames(trace[2])[0].startswith("test_a_snapshot")
    assert "total_allocated: 5.0MiB" in torch.cuda._memory_viz.segsum(snapshot)

    make()
    torch.cuda.memory._record_memory_history(
        context=None, clear_history=True, skip_actions=["alloc"]
    )
    make()
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    assert [(it["action"], frames(it)) for it in trace] == [(it, []) for it in actions[2:4]]
    torch.cuda.memory._record_memory_history(None)
    assert not any(torch.cuda.memory._snapshot()["device_traces"])


@installed
def test_the_profiler_sees_the_memory():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        filled(5 * MIB, 1)
    changes = {it.key: it.self_device_memory_usage for it in profile.key_averages()}
    assert (changes["aten::empty"], changes["[memory]"]) == (5 * MIB, -5 * MIB)


@installed
def test_pytorch_and_cupy_use_what_the_other_has_freed():
    import cupy

    cuvmm.cupy.install()
    cuvmm.set_limit(1024 * MIB)
    for value in range(1, 4):
        assert filled(700 * MIB, value)[-1].item() == value
        with cupy.cuda.Stream(non_blocking=True):
            assert int(cupy.full(700 * MIB, value, "uint8")[-1]) == value
    lent = torch.from_dlpack(cupy.arange(4))
    lent.record_stream(torch.cuda.Stream())
    assert lent.tolist() == [0, 1, 2, 3]


@pytest.mark.gpu
def test_exit_is_clean_with_tensors_graphs_and_queued_work():
    code = """if True:
        import cupy, cuvmm, torch
        cuvmm.torch.install()
        cuvmm.cupy.install()
        torch.cuda.memory._record_memory_history()
        x, graph = torch.ones(512, 512, device="cuda"), torch.cuda.CUDAGraph()
        x @ x
        with torch.cuda.graph(graph):
            y = x + x
        graph.replay()
        x.record_stream(torch.cuda.Stream())
        stream = cupy.cuda.Stream()
        stream.use()
        array = cupy.ones(1 << 20)
        torch.cuda._sleep(500_000_000)
    """
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stderr) == (0, "")
