"""Installing under PyTorch, which needs no device."""

import os
import subprocess
import sys

import pytest

import cuvmm
from pytorch import quick_compiler, torch


def test_installing_twice_is_harmless_and_starts_no_cuda():
    cuvmm.torch.install()
    cuvmm.torch.install()
    assert torch.cuda.get_allocator_backend() == "cuvmm"
    assert not torch.cuda.is_initialized()


def test_the_class_compiles_with_no_warning_and_later_processes_need_no_compiler(tmp_path):
    compiler, log = tmp_path / "a compiler", tmp_path / "log"
    compiler.write_text(f'#!/bin/sh\necho ran >>"{log}"\nexec c++ -Wall -Wextra "$@" -O0 -Werror\n')
    compiler.chmod(0o755)
    os.environ.update(XDG_CACHE_HOME=str(tmp_path / "a cache"), CXX=f"'{compiler}'")
    command = [sys.executable, "-c", "import cuvmm; cuvmm.torch.install()"]
    subprocess.run(command, check=True)
    assert log.read_text() == "ran\n"

    os.environ.update(PATH="", CXX="")
    cuvmm.torch.install()
    assert torch.cuda.get_allocator_backend() == "cuvmm"


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"PATH": "", "CXX": ""}, "needs a C\\+\\+ compiler.*install g\\+\\+"),
        ({"CXX": "absent-compiler -O1"}, "CXX names 'absent-compiler'"),
        ({"CXX": "'g++"}, "CXX is not a command"),
        ({"CXX": "c++ --no-such-flag"}, "(?s)didn't compile.*error.*no-such-flag"),
    ],
)
def test_with_no_compiler_that_works_pytorch_keeps_its_own(variables, words, tmp_path):
    os.environ.update(variables, XDG_CACHE_HOME=str(tmp_path))
    with pytest.raises(cuvmm.Error, match=words):
        cuvmm.torch.install()
    assert torch.cuda.get_allocator_backend() == "native"


def test_a_cache_that_is_spoilt_or_cannot_be_written_is_no_obstacle(tmp_path):
    from cuvmm.torch import _build

    (tmp_path / "cuvmm").mkdir()
    (tmp_path / "cuvmm" / f"torch-{_build._fingerprint()}.so").write_text("spoilt")
    os.environ["CXX"], log = quick_compiler(tmp_path)
    for cache in tmp_path, os.devnull:
        os.environ["XDG_CACHE_HOME"] = str(cache)
        code = (
            "import cuvmm, torch; cuvmm.torch.install(); exit(torch.cuda.get_allocator_backend())"
        )
        ran = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
        assert ran.stderr == b"cuvmm\n"
    assert log.read_text() == "ran\n" * 2


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        (torch.version, "cuda", None, "built without CUDA"),
        (torch, "__version__", "2.9.1+cu128", "needs PyTorch 2.11 or later"),
    ],
)
def test_a_pytorch_that_will_not_do_is_named(owner, name, value, words):
    setattr(owner, name, value)
    with pytest.raises(cuvmm.Error, match=words):
        cuvmm.torch.install()


def test_a_method_that_pytorch_is_removing_is_not_needed():
    kept = {"capture_begin": print, "capture_end": print}
    torch.cuda.CUDAGraph = type("CUDAGraph", (), kept)
    cuvmm.torch.install()
    assert torch.cuda.get_allocator_backend() == "cuvmm"


@pytest.mark.filterwarnings("error")
def test_a_failure_leaves_pytorch_as_it_was():
    graph = torch.cuda.CUDAGraph = type("CUDAGraph", (), {"capture_begin": print})
    with pytest.raises(cuvmm.Error, match=r"no CUDAGraph\.capture_end"):
        cuvmm.torch.install()
    graph.capture_end = print
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    with pytest.raises(UserWarning):
        cuvmm.torch.install()
    assert (torch.cuda.get_allocator_backend(), graph.capture_begin) == ("native", print)


def test_pytorchs_own_settings_get_a_warning():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    with pytest.warns(UserWarning, match="PYTORCH_CUDA_ALLOC_CONF.*CUVMM_CONF"):
        cuvmm.torch.install()


@pytest.mark.gpu
def test_too_late_is_an_error_and_pytorch_goes_on():
    ones = torch.ones(4, device="cuda")
    with pytest.raises(cuvmm.Error, match="too late"):
        cuvmm.torch.install()
    assert (ones + ones).sum().item() == 8
