"""Blocks that another process, with no privilege, maps too."""

import os
import pickle
import socket
import subprocess
import sys

import pytest

import cuvmm
import sharer
from driver import MIB, Stream, stat
from sharer import SIZE


def start(role):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        return ours, subprocess.Popen([sys.executable, sharer.__file__, role], stdin=theirs)


def test_a_child_reads_and_writes_a_block_and_its_death_does_no_harm():
    stream, (link, child) = Stream(), start("importer")
    pointer, export = sharer.exported(stream)
    sharer.send(link, export)
    assert link.recv(100) == b"written"
    child.kill(), child.wait()
    assert stream.values(pointer) == stream.values(pointer + SIZE - MIB) == {2}
    cuvmm.free(pointer), cuvmm.trim()
    assert cuvmm.stats()["pending_bytes.current"] == SIZE
    export.close(), export.close(), cuvmm.trim()
    assert stat("active") == 1


def test_the_end_of_a_with_closes_an_export_and_an_import():
    _, export = sharer.exported(Stream())
    with export as same, cuvmm.Import(same.description, same.descriptors) as imported:
        assert cuvmm.describe(imported.pointer).size == SIZE
    for use in lambda: export.descriptors, lambda: imported.__cuda_array_interface__:
        with pytest.raises(cuvmm.InvalidArgumentError, match="has been closed"):
            use()


def test_an_import_outlives_its_exporter():
    stream, (link, child) = Stream(), start("exporter")
    imported = sharer.receive(link, stream)
    child.kill(), child.wait()
    stream.filled(2 * SIZE, 3)
    assert stream.values(imported.pointer) == {1}
    stream.fill(imported.pointer, SIZE, 2)
    assert stream.values(imported.pointer + SIZE - MIB) == {2}


def test_an_import_stays_mapped_for_queued_work_on_a_stream_that_has_been_forgotten():
    stream, user = Stream(), Stream()
    _, export = sharer.exported(stream)
    addresses = cuvmm.stats()["address_bytes.current"]
    imported = cuvmm.Import(export.description + "\n", export.descriptors, stream=user)
    user.stall(), user.fetch(imported.pointer)
    cuvmm.forget_stream(user), cuvmm.forget_stream(stream)
    del imported
    assert cuvmm.stats()["address_bytes.current"] > addresses
    user.resume(), cuvmm.trim()
    assert (user.fetched(), cuvmm.stats()["address_bytes.current"]) == ({1}, addresses)


@pytest.mark.parametrize("device", [0, pytest.param(1, marks=pytest.mark.stand_in)])
def test_an_import_stays_mapped_for_a_stream_that_was_recorded(device):
    user, (_, export) = Stream(device), sharer.exported(Stream())
    imported = cuvmm.Import(bytearray(export.description, "ascii") + b"\0", export.descriptors)
    cuvmm.allow_peer(imported.device, device)
    cuvmm.record_stream(imported.pointer, user, device=device)
    user.stall(), user.fetch(imported.pointer)
    imported.close(), imported.close()
    user.resume(), user.finish()
    assert user.fetched() == {1}


def test_what_is_not_an_export_is_refused():
    pointer, export = sharer.exported(Stream())
    text, right, null = export.description, export.descriptors, os.open(os.devnull, os.O_RDWR)
    for call, words in [
        (lambda: cuvmm.Export(cuvmm.allocate(MIB)), "not from a pool that was made exportable"),
        (lambda: cuvmm.Export(pointer + 512), "not the start of a live block"),
        (lambda: cuvmm.Import(text.replace(" 1 ", " 2 "), right), 'has the version "2"'),
        (lambda: cuvmm.Import(text, right[1:]), f"{len(right) - 1} descriptors came with it"),
        (lambda: cuvmm.Import(text, [null, *right[1:]]), "descriptor 0 is not that of"),
        (lambda: cuvmm.Import(text, [*right[1:], 9999]), "9999 is not open"),
        (
            lambda: cuvmm.Import(f"{text.rpartition(',')[0]},{10 * MIB}", right),
            "a chunk of another size",
        ),
    ]:
        with pytest.raises(cuvmm.InvalidArgumentError, match=words):
            call()
    with pytest.raises(TypeError, match="a description must be a str"):
        cuvmm.Import(None, right)
    with pytest.raises(TypeError, match="send_fds"):
        pickle.dumps(export)
    export.close()
    with pytest.raises(cuvmm.InvalidArgumentError, match="has been closed"):
        cuvmm.Import(text, export.descriptors)
