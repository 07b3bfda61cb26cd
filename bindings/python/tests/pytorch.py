"""What the tests under PyTorch share."""

import functools

import pytest

import cuvmm

torch = pytest.importorskip("torch")


def installed(test):
    """A fixture would run before the test has its own process."""

    @pytest.mark.gpu
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        cuvmm.torch.install()
        test(*arguments, **fixtures)

    return run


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
