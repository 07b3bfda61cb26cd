"""A process that does what it is told with the tensors that it is sent."""

import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import time

import cuvmm
from pytorch import copied, torch, values


def serve(link, is_on_cuvmm):
    if is_on_cuvmm:
        cuvmm.torch.install()
    held = []
    while True:
        try:
            link.send(obey(held, *link.recv()))
        except EOFError:
            return
        except RuntimeError as error:
            link.send(str(error))


def obey(held, order, argument):
    if order == "hold":
        held.append(argument)
    elif order == "write":
        held[-1].copy_(copied(held[-1].numel(), argument))
        torch.cuda.synchronize()
    elif order == "drop":
        held.clear()
    elif order == "make":
        held.append(copied(*argument))
        return held[-1]
    elif order == "limit files":
        resource.setrlimit(resource.RLIMIT_NOFILE, (argument, argument))
    elif order == "fork":
        if (child := os.fork()) == 0:
            time.sleep(100)
            os._exit(0)
        return child
    elif order == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    elif order == "exit":
        sys.exit()
    return [values(tensor) for tensor in held]


@contextlib.contextmanager
def receiver(*, is_on_cuvmm=True):
    """A function that gives it an order, and gives its answer or None if it has gone."""
    own, its = torch.multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=serve, args=[its, is_on_cuvmm])
    process.start()
    its.close()

    def ask(order, argument=None):
        own.send((order, argument))
        if order == "die":
            return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        try:
            return own.recv()
        except EOFError:
            return process.join()

    try:
        yield ask
    finally:
        own.close()
        process.join()
