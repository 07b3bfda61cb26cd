"""PyTorch on two devices, which are the stand-in's."""

import os
import subprocess
import sys

import pytest

from conftest import build_library

pytest.importorskip("torch")

COPIES = """
import cuvmm, torch
cuvmm.torch.install()
for first, second in (0, 1), (1, 0):
    numbers = torch.arange(1 << 21)
    here = numbers.cuda(first)
    there = here.cuda(second)
    here.record_stream(torch.cuda.current_stream(second))
    assert cuvmm.describe(there.data_ptr()).device == second
    print(torch.equal(there.cpu(), numbers), torch.cuda.memory_allocated(second) >> 20)
    del here, there
"""


@pytest.mark.stand_in
@pytest.mark.parametrize("variables", [{}, {"NO_PEERS": "1"}])
def test_tensors_copy_between_devices(variables, tmp_path):
    runtime = build_library("stand_in_runtime.cpp", tmp_path / "libcuda.so.1")
    (tmp_path / "libcuda.so").symlink_to(runtime)
    cuvmm_is_built = [sys.executable, "-c", "import cuvmm; cuvmm.torch.install()"]
    subprocess.run(cuvmm_is_built, check=True)
    os.environ.update(variables, LD_PRELOAD=str(runtime), LD_LIBRARY_PATH=str(tmp_path))
    ran = subprocess.run(
        [sys.executable, "-c", COPIES], capture_output=True, text=True, check=False
    )
    assert (ran.returncode, ran.stdout) == (0, "True 16\nTrue 16\n"), ran.stderr
