"""PyTorch on two devices, which are the stand-in's."""

import os

import pytest

import cuvmm
from pytorch import on_any_driver, torch


@pytest.mark.stand_in
@on_any_driver
@pytest.mark.parametrize("variables", [{}, {"NO_PEERS": "1"}])
def test_tensors_copy_between_devices(variables):
    os.environ.update(variables)
    for first, second in (0, 1), (1, 0):
        numbers = torch.arange(1 << 21)
        here = numbers.cuda(first)
        there = here.cuda(second)
        here.record_stream(torch.cuda.current_stream(second))
        assert cuvmm.describe(there.data_ptr()).device == second
        assert torch.equal(there.cpu(), numbers)
        assert torch.cuda.memory_allocated(second) == 16 << 20
        del here, there
