"""The larger parts of PyTorch: cuDNN's search, workers and ranks."""

import subprocess
import sys
from pathlib import Path

import pytest

from driver import MIB
from pytorch import filled, holds, installed, torch


@installed
def test_cudnn_searches_for_its_algorithm():
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    layer, images = torch.nn.Conv2d(32, 32, 3), torch.randn(8, 32, 64, 64)
    expected = layer(images)
    actual = layer.cuda()(images.cuda())
    actual.sum().backward()
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-3, rtol=1e-3)


class Freeing(torch.utils.data.Dataset):
    """Its workers free the tensors that they inherit."""

    def __init__(self):
        self.inherited = [filled(MIB, 1) for _ in range(2)]

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.inherited.clear()
        return torch.full((1024,), index)


@installed
def test_forked_workers_load_data():
    data = Freeing()
    options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": "fork"}
    batches = torch.utils.data.DataLoader(data, 8, **options)
    assert sum(batch.cuda(non_blocking=True).sum() for batch in batches) == 1024 * sum(range(64))
    assert holds(torch.cat(data.inherited), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_distributed_training_under_torchrun(ranks):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--standalone", "--local-addr=127.0.0.1", str(Path(__file__).with_name("rank.py"))]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (ran.returncode, ran.stdout.count("agrees under cuvmm")) == (0, ranks), ran.stderr[
        -3000:
    ]
