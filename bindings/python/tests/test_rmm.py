import os
import subprocess
import sys

import pytest

import cuvmm
from driver import MIB, Stream, stat

rmm = pytest.importorskip("rmm")


def python(code):
    command, environment = [sys.executable, "-c", code], {**os.environ, "CUVMM": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.no_driver
def test_the_switch_installs_it_with_no_driver():
    ran = python("import rmm; print(type(rmm.mr.get_per_device_resource(5)).__name__)")
    assert (ran.stdout, ran.stderr) == ("CallbackMemoryResource\n", "")


def test_a_free_is_ordered_on_its_stream_which_can_then_be_destroyed():
    allocate, deallocate = cuvmm.rmm._callbacks(0)
    home, reader = Stream(), Stream()
    pointer = allocate(8 * MIB, home)
    home.fill(pointer, 8 * MIB, 7), home.finish()
    reader.stall(), reader.fetch(pointer), deallocate(pointer, 8 * MIB, reader), reader.destroy()
    assert allocate(8 * MIB, home) == pointer
    home.fill(pointer, 8 * MIB, 9), reader.resume()
    assert (home.values(pointer), reader.fetched()) == ({9}, {7})
    deallocate(pointer, 8 * MIB, home), home.destroy()
    assert (cuvmm.trim(), allocate(0, Stream())) == (8 * MIB, 0)


def test_running_out_is_a_memory_error():
    cuvmm.rmm.install(), cuvmm.set_limit(8 * MIB)
    with pytest.raises(MemoryError, match=r"limit is 8\.00 MiB"):
        rmm.mr.get_per_device_resource(0).allocate(9 * MIB)


@pytest.mark.gpu
def test_buffers_come_from_cuvmm():
    cuvmm.rmm.install()
    stream = rmm.pylibrmm.stream.Stream()
    buffer = rmm.DeviceBuffer.to_device(b"x" * MIB, stream)
    assert (buffer.tobytes(stream), stat("requested_bytes")) == (b"x" * MIB, MIB)
    del buffer, stream
    assert cuvmm.trim() == 2 * MIB


@pytest.mark.gpu
def test_exiting_with_a_live_buffer_is_clean():
    ran = python("import rmm, sys; sys.kept = rmm.DeviceBuffer(size=8)")
    assert (ran.returncode, ran.stderr) == (0, "")
