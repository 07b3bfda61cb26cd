"""Bytes that grow in place, and the tensors and arrays that view them."""

import pytest

import cuvmm
from driver import MIB, Stream, stat


def test_it_grows_shrinks_and_has_slots_at_one_pointer():
    stream = Stream()
    with cuvmm.Growable(1 << 34, step=4 * MIB, stream=stream) as buffer:
        buffer.resize(MIB)
        stream.fill(buffer.pointer, MIB, 7)
        buffer.reserve(9 * MIB)
        buffer.back(1 << 33, MIB)
        stream.fill(buffer.pointer + (1 << 33), MIB, 8)
        assert (buffer.size, buffer.capacity, stat("allocated_bytes")) == (MIB, 12 * MIB, 16 * MIB)
        with pytest.raises(cuvmm.InvalidArgumentError, match="maximum"):
            buffer.resize(1 << 35)
        cuvmm.set_limit(64 * MIB)
        with pytest.raises(cuvmm.OutOfMemoryError):
            buffer.resize(65 * MIB)
        assert [stream.values(buffer.pointer + at) for at in (0, 1 << 33)] == [{7}, {8}]
        buffer.release(1 << 33, MIB)
        buffer.resize(1)
        assert stat("allocated_bytes") == 4 * MIB
    assert stat("allocated_bytes") == 0
    with pytest.raises(cuvmm.InvalidArgumentError, match="no growable"):
        buffer.resize(1)


def test_a_view_or_an_unused_capsule_keeps_just_its_own_range():
    buffer = cuvmm.Growable(64 * MIB)
    with pytest.raises(cuvmm.InvalidArgumentError, match="neither within its length nor backed"):
        buffer.view(0, 1)
    for borrow in lambda: buffer.view(0, MIB), lambda: buffer.view(0, MIB).__dlpack__(stream=-1):
        buffer.resize(8 * MIB)
        borrowed = borrow()
        buffer.resize(MIB)
        with pytest.raises(cuvmm.InvalidArgumentError, match="still views"):
            buffer.resize(0)
        del borrowed
        buffer.resize(0)
    buffer.resize(MIB)
    assert buffer.__cuda_array_interface__["data"] == (buffer.pointer, False)
    with pytest.raises(cuvmm.InvalidArgumentError, match="still views"):
        buffer.resize(0)


def test_a_view_can_be_used_after_its_growable_is_closed():
    with cuvmm.Growable(64 * MIB) as buffer:
        buffer.resize(MIB)
        view = buffer.view(512)
    assert view.__cuda_array_interface__["data"] == (buffer.pointer + 512, False)
    capsule = view.__dlpack__()
    del view
    assert stat("allocated_bytes") == 2 * MIB
    del capsule
    assert stat("allocated_bytes") == 0


def test_one_that_is_closed_during_a_capture_comes_back_at_a_trim():
    stream, buffer = Stream(), cuvmm.Growable(64 * MIB)
    buffer.resize(MIB)
    buffer.view().__dlpack__(stream=-1)
    with cuvmm.Pool("graph").capture(stream):
        buffer.close()
    assert stat("allocated_bytes") == 2 * MIB
    cuvmm.trim()
    assert stat("reserved_bytes") == 0


def test_a_tensor_views_it_with_no_copy_and_outlives_it():
    torch = pytest.importorskip("torch")
    cuvmm.torch.install()
    torch.set_num_threads(1)
    buffer = cuvmm.Growable(64 * MIB)
    buffer.resize(16)
    first = torch.from_dlpack(buffer).view(torch.float32).copy_(torch.arange(4.0))
    buffer.resize(8 * MIB)
    assert torch.from_dlpack(buffer).data_ptr() == first.data_ptr() == buffer.pointer
    with pytest.raises(cuvmm.InvalidArgumentError, match="still views"):
        buffer.resize(0)
    buffer.close()
    cuvmm.trim()
    assert first.tolist() == [0, 1, 2, 3]
    del first
    assert stat("allocated_bytes") == 0


@pytest.mark.gpu
def test_cupy_views_it_both_ways_on_a_stream_of_its_own():
    cupy = pytest.importorskip("cupy")
    buffer = cuvmm.Growable(64 * MIB)
    buffer.resize(8 * MIB)
    with cupy.cuda.Stream(non_blocking=True):
        cupy.from_dlpack(buffer).fill(3)
        array = cupy.asarray(buffer.view(MIB))
        assert (array.data.ptr, int(array.sum())) == (buffer.pointer + MIB, 21 * MIB)
    with pytest.raises(cuvmm.InvalidArgumentError, match="still views"):
        buffer.resize(0)
    del array
    buffer.resize(0)


def test_the_reports_say_what_the_rust_ones_do():
    cuvmm.configure("backend:fallback,slack:0")
    cuvmm.allocate(1000)
    parts = cuvmm.breakdown()
    assert (parts["requested"], parts["rounding"]) == (1000, 24)
    assert sum(parts.values()) == stat("reserved_bytes")
    assert cuvmm.ignored_settings() == ["`slack` is ignored: the fallback moves nothing"]
    with pytest.raises(cuvmm.UnavailableError, match=cuvmm.fallback_reason()):
        cuvmm.Growable(MIB)
