"""`cuvmm run`, as the wheel installs it, over Python."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

COMMAND = Path(sysconfig.get_path("scripts")) / "cuvmm"
BOTH = """
import cuvmm, driver
with driver.context():
    theirs, ours = driver.made_by("cuMemAlloc_v2", 8 << 20), cuvmm.allocate(4 << 20)
    print(driver.stat("requested_bytes") >> 20)
"""


def run(*arguments):
    command, here = [COMMAND, "run", *arguments], Path(__file__).parent
    return subprocess.run(command, cwd=here, capture_output=True, text=True, check=False)


@pytest.fixture(autouse=True)
def driver_alone(environment, monkeypatch):
    """The stand-in's runtime has the driver's functions too, and would come before ours."""
    if environment:
        monkeypatch.delenv("LD_PRELOAD")


def test_the_package_and_the_program_share_one_allocator():
    ran = run("--all", "--report", sys.executable, "-c", BOTH)
    assert ran.stdout == "12\n", ran.stderr
    assert ran.stderr.count("\n") == 1
    assert "peak requested 12.0 MiB" in ran.stderr


@pytest.mark.parametrize("code", ["pass", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit"])
def test_a_python_without_the_package_gets_one_warning(code):
    ran = run(sys.executable, "-S", "-c", code)
    assert ran.returncode == 0
    assert ran.stderr.count("has not loaded the package cuvmm") == 1
    assert run(sys.executable, "-c", code).stderr == ""


@pytest.mark.gpu
def test_pytorch_and_a_library_on_the_runtime_share_it_across_a_graph():
    code = """if True:
        import cuvmm, torch
        from cuda.bindings import runtime
        x, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
        _, pointer = runtime.cudaMallocAsync(1 << 30, 0)
        with torch.cuda.graph(graph):
            y = x * 2
        runtime.cudaFreeAsync(pointer, 0), graph.replay()
        print(y.sum().item(), cuvmm.stats()["requested_bytes.all.peak"] >> 30)
    """
    ran = run(sys.executable, "-c", code)
    assert (ran.returncode, ran.stdout) == (0, "2097152.0 1\n"), ran.stderr
