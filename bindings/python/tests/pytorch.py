"""What the tests under PyTorch share."""

import functools

import pytest

import cuvmm

torch = pytest.importorskip("torch")


def on_any_driver(test):
    """A fixture would run before the test has its own process. Such a test needs no kernel."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        cuvmm.torch.install()
        # A fork has none of the parent's threads for work on the CPU.
        torch.set_num_threads(1)
        test(*arguments, **fixtures)

    return run


def quick_compiler(folder):
    """For a test of the cache: a compiler that takes three seconds, and copies the class from the
    shared cache. Each call adds a line to the log that comes with it."""
    from cuvmm.torch import _build

    cuvmm.version()
    compiled, compiler, log = _build.load()._name, folder / "compiler", folder / "log"
    steps = f'echo ran >>"{log}"; until [ "$1" = -o ]; do shift; done; cp "{compiled}" "$2"'
    compiler.write_text(f"#!/bin/sh\nsleep 3; {steps}\n")
    compiler.chmod(0o755)
    return str(compiler), log


def installed(test):
    return pytest.mark.gpu(on_any_driver(test))


def copied(size, value):
    """Like `filled`, with no kernel."""
    return torch.full((size,), value, dtype=torch.uint8).cuda()


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def values(tensor):
    """The least and the greatest, with no kernel."""
    return {int(end) for end in tensor.cpu().aminmax()}


def capture(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        return graph, work()


def kept():
    torch.cuda.empty_cache()
    return cuvmm.stats()["kept_bytes.current"]


def pool_id(tensor):
    """That of the segment that the tensor is in."""
    for segment in torch.cuda.memory_snapshot():
        if 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]:
            return segment["segment_pool_id"]
    return None


def filled(size, value):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


def holds(tensor, value):
    return bool((tensor == value).all())


def keep_busy():
    """About 0.3 s on the current stream."""
    torch.cuda._sleep(500_000_000)


def load_kernels():
    """Loading a kernel may wait for the device, which would hide a race."""
    assert holds(filled(1 << 20, 1) + 1, 2)
    torch.cuda._sleep(1)
    torch.cuda.empty_cache()


def small_model():
    layers = [torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 8)]
    return torch.nn.Sequential(*layers).cuda()


def trained(model, batches):
    """Its parameters after a step on each batch, with a trim after each."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        torch.cuda.empty_cache()
    return list(model.parameters())
