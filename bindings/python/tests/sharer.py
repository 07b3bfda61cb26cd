"""The other process of the tests of sharing. Its standard input is a socket."""

import os
import socket
import sys

import cuvmm
from driver import MIB, Stream, library

SIZE = 20 * MIB
NOBODY = 65534


def exported(stream):
    """A block of ones that starts inside a chunk, and its export."""
    with cuvmm.Pool("shared", exportable=True).use():
        cuvmm.allocate(3 * MIB, stream=stream)
        pointer = stream.filled(SIZE, 1)
    stream.finish()
    return pointer, cuvmm.Export(pointer)


def send(link, export):
    socket.send_fds(link, [export.description.encode()], export.descriptors)


def receive(link, stream):
    description, descriptors, _, _ = socket.recv_fds(link, 65536, 253)
    imported = cuvmm.Import(description, descriptors, stream=stream)
    for descriptor in descriptors:
        os.close(descriptor)
    return imported


def main():
    link = socket.socket(fileno=0)
    # The libraries may be in folders that only their owner can read.
    cuvmm.version(), library()
    if os.getuid() == 0:
        os.setgroups([]), os.setgid(NOBODY), os.setuid(NOBODY)
    stream = Stream()
    if sys.argv[1] == "exporter":
        _, export = exported(stream)
        send(link, export)
    else:
        imported = receive(link, stream)
        assert (imported.size, stream.values(imported.pointer + SIZE - MIB)) == (SIZE, {1})
        stream.fill(imported.pointer, SIZE, 2), stream.finish()
        link.send(b"written")
    link.recv(1)


if __name__ == "__main__":
    main()
