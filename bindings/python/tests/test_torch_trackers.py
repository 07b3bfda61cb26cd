"""Libraries that register PyTorch's memory."""

import ctypes
import os

import pytest

import cuvmm
from conftest import build_library
from driver import MIB, call, context
from pytorch import capture, empty, holds, installed, on_any_driver, torch


@on_any_driver
def test_a_tracker_hears_of_every_chunk_through_moves_pools_and_trims(tmp_path):
    from cuvmm.torch import _build

    options = [f"-isystem{it}" for it in [_build.TORCH / "include", *_build._cuda_headers()]]
    options += [*_build._flags(), "-O0", f"-L{_build.TORCH / 'lib'}", "-lc10", "-lc10_cuda"]
    tracker = ctypes.CDLL(str(build_library("tracker.cpp", tmp_path / "libtracker.so", *options)))
    cuvmm.configure("slack:0")
    tensors = [empty(32 * MIB) for _ in range(6)][::2]
    tracker.attach()
    assert (tracker.registered_mebibytes(0), len(torch.cuda.memory_snapshot())) == (192, 1)

    tensors.append(empty(96 * MIB))
    assert cuvmm.stats()["chunks.moved"] > 0
    pools = torch.cuda.MemPool(), torch.cuda.MemPool(no_split=True)
    for pool in pools:
        with torch.cuda.use_mem_pool(pool):
            tensors.append(empty(32 * MIB))
        assert tracker.registered_mebibytes(pool.id[1]) == 32
    ids = [0, *(pool.id[1] for pool in pools)]
    del pools, pool, tensors
    torch.cuda.empty_cache()
    assert list(map(tracker.registered_mebibytes, ids)) == [0, 0, 0]


@installed
def test_ordinary_and_graph_memory_has_the_flags_that_registration_needs():
    pointer_is_rdma_capable, pointer_handle_types, device_has_rdma = 15, 14, 110

    def asked(name, *arguments):
        answer = ctypes.c_size_t()
        with context():
            call(name, ctypes.byref(answer), *arguments)
        return answer.value

    for tensor in empty(MIB), empty(64 * MIB), capture(lambda: empty(64 * MIB).zero_())[1]:
        assert asked("cuPointerGetAttribute", pointer_handle_types, tensor.data_ptr()) & 1
        is_capable = asked("cuPointerGetAttribute", pointer_is_rdma_capable, tensor.data_ptr())
        assert is_capable == asked("cuDeviceGetAttribute", device_has_rdma, 0)


@pytest.mark.gpu
def test_nccl_runs_with_its_registration_hook_and_a_pool(tmp_path):
    os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = "1"
    cuvmm.torch.install()
    device, early = torch.device("cuda", 0), torch.ones(16 * MIB, device="cuda")
    place = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("nccl", place, rank=0, world_size=1, device_id=device)
    backend = torch.distributed.group.WORLD._get_backend(device)
    # PyTorch offers NCCL's allocator only on a device that has multicast.
    has_allocator = backend.supports_tensor_alloc(device)
    pool = torch.cuda.MemPool(backend.mem_allocator if has_allocator else None)
    with torch.cuda.use_mem_pool(pool):
        pooled = torch.ones(MIB, device="cuda")
    for tensor in early, pooled, torch.ones(64 * MIB, device="cuda"):
        torch.distributed.all_reduce(tensor)
        assert tensor.mean().item() == 1
    del early, tensor
    torch.cuda.empty_cache()
    torch.distributed.destroy_process_group()


@installed
def test_symmetric_memory_is_made_and_exchanged(tmp_path):
    from torch.distributed import _symmetric_memory as symmetric

    device, place = torch.device("cuda", 0), f"file://{tmp_path}/store"
    torch.distributed.init_process_group("nccl", place, rank=0, world_size=1, device_id=device)
    tensor = symmetric.empty(MIB, dtype=torch.uint8, device=device).fill_(7)
    handle = symmetric.rendezvous(tensor, torch.distributed.group.WORLD)
    assert holds(handle.get_buffer(0, (MIB,), torch.uint8), 7)
    torch.distributed.destroy_process_group()
