"""Overflow, rebalancing, the room for other libraries, and the error, through the C library."""

import os
import pickle
import time

import pytest

import cuvmm
from driver import MIB, Stream, stat


def on_host():
    return cuvmm.stats()["overflow_bytes.current"]


def test_blocks_overflow_with_one_warning_and_a_rebalance_trades_their_places(capfd):
    cuvmm.configure("limit:64MiB,overflow:256MiB")
    stream = Stream()
    blocks = [stream.filled(size * MIB, size) for size in (40, 30, 2)]
    assert (on_host(), capfd.readouterr().err.count("overflow to the host")) == (8 * MIB, 1)
    shown = [it for segment in cuvmm.snapshot()["segments"] for it in segment["blocks"]]
    assert [it.get("overflow_size", 0) // MIB for it in shown] == [0, 6, 2]

    cuvmm.set_cold(blocks[0])
    cuvmm.rebalance()
    assert on_host() == 40 * MIB
    assert [stream.values(it + MIB) for it in blocks] == [{40}, {30}, {2}]
    cuvmm.set_cold(blocks[0], cold=False)
    cuvmm.free(blocks[1])
    cuvmm.rebalance()
    assert (on_host(), stream.values(blocks[0] + 39 * MIB)) == (0, {40})
    with pytest.raises(cuvmm.InvalidArgumentError, match="not the start of a live block"):
        cuvmm.set_cold(blocks[1])


@pytest.mark.stand_in
def test_the_headroom_comes_back_with_no_further_call():
    stream = Stream()
    blocks = [cuvmm.allocate(256 * MIB, stream=stream) for _ in range(4)]
    stream.stall()
    cuvmm.free(blocks[0])
    assert stat("reserved_bytes") == 1024 * MIB
    stream.resume()
    deadline = time.monotonic() + 30
    while stat("reserved_bytes") > 992 * MIB and time.monotonic() < deadline:
        time.sleep(0.01)
    assert stat("reserved_bytes") == 992 * MIB


def test_the_error_names_labels_and_its_snapshot(tmp_path):
    cuvmm.configure(f"limit:64MiB,history:100,snapshot_on_oom:{tmp_path}/Full.pickle")
    with cuvmm.labelled("cache"):
        cuvmm.allocate(60 * MIB)
    with pytest.raises(cuvmm.OutOfMemoryError, match=r'(?s)1 block from "cache".*`limit:70MiB`\.$'):
        cuvmm.allocate(10 * MIB)
    saved = pickle.loads((tmp_path / f"Full.{os.getpid()}.pickle").read_bytes())
    assert saved["device_traces"][0][-1]["action"] == "oom"
