"""The variable CUVMM, and PyTorch's own settings."""

import os
import subprocess
import sys

import pytest

import cuvmm
from driver import MIB
from pytorch import empty, on_any_driver, quick_compiler, torch

pytest.importorskip("cupy")

HOSTS = """
import torch, cupy
pool = cupy.get_default_memory_pool()
print(torch.cuda.get_allocator_backend(), type(pool).__module__.split(".")[0])
"""
# Whether anything of cuvmm's, and any host, has been imported.
IMPORTED = """
import sys
print(any("cuvmm" in name for name in sys.modules), "torch" in sys.modules or "cupy" in sys.modules)
"""


def run(*arguments, **variables):
    command = [sys.executable, *(arguments if len(arguments) > 1 else ["-c", *arguments])]
    environment = {**os.environ, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_nothing_is_imported_before_it_is_needed():
    for variables in {}, {"CUVMM": ""}, {"CUVMM": "0"}:
        assert run(IMPORTED, **variables).stdout == "False False\n"
    assert run(IMPORTED, CUVMM="1").stdout == "True False\n"


@pytest.mark.parametrize(
    ("value", "hosts"),
    [
        ("1", "cuvmm cuvmm"),
        (" 'Torch'\r", "cuvmm cupy"),
        ("cupy,", "native cuvmm"),
        ("off", "native cupy"),
    ],
)
def test_it_picks_the_hosts(value, hosts):
    looks_first = "import importlib.util; importlib.util.find_spec('torch')"
    ran = run(looks_first + HOSTS, CUVMM=value)
    assert (ran.stdout.strip(), ran.stderr) == (hosts, "")


def test_ranks_and_their_children_are_switched_and_compile_once(tmp_path):
    (compiler, log), script = quick_compiler(tmp_path), tmp_path / "train.py"
    script.write_text(
        "import multiprocessing, sys, torch\n"
        "sys.stdout.write(torch.cuda.get_allocator_backend() + ' ')\n"
        "if __name__ == '__main__' and sys.argv[1] == '0':\n"
        "    multiprocessing.get_context('spawn').Process().start()\n"
    )
    os.environ.update(CUVMM="1", CXX=compiler, XDG_CACHE_HOME=str(tmp_path))
    commands = [[sys.executable, script, str(rank)] for rank in range(8)]
    ranks = [subprocess.Popen(it, stdout=subprocess.PIPE, text=True) for it in commands]
    assert "".join(rank.communicate()[0] for rank in ranks) == "cuvmm " * 9
    assert log.read_text() == "ran\n"


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"CUVMM": "jax"}, "must be 1, 0, torch, cupy, numba or rmm"),
        ({"CUVMM": "cupy", "CUVMM_CONF": "limt:1G"}, "`limt` in CUVMM_CONF is not known"),
    ],
)
def test_a_bad_variable_stops_the_program_at_once(variables, words):
    ran = run("print('ran')", **variables)
    assert (ran.returncode, ran.stdout, len(ran.stderr.splitlines())) == (1, "", 1)
    assert words in ran.stderr


@pytest.mark.parametrize(
    "call", ["work()", "t = threading.Thread(target=work); t.start(); t.join()"]
)
def test_a_host_that_cannot_be_switched_stops_even_a_program_that_catches_errors(call, tmp_path):
    code = "import threading\ndef work():\n try: import torch\n except Exception: pass\n"
    ran = run(f"{code}{call}\nprint('ran')", CUVMM="1", CXX="absent", XDG_CACHE_HOME=str(tmp_path))
    assert (ran.returncode, ran.stdout) == (1, "")
    assert "CXX names 'absent'" in ran.stderr


def test_limits_and_rounding_in_pytorchs_variable_apply_and_its_backend_does_not():
    code = """if True:
        import os, torch, cuvmm
        torch.cuda.init()
        print(cuvmm.settings(), os.environ["PYTORCH_ALLOC_CONF"])
    """
    text = (
        "backend:cudaMallocAsync,expandable_segments:False,roundup_power2_divisions:[64:8,>:4],"
        "per_process_memory_fraction:0.5, garbage_collection_threshold:0.6,max_split_size_mb:64"
    )
    own = "garbage_collection_threshold:0.9"
    ran = run(code, CUVMM="1", PYTORCH_ALLOC_CONF=text, CUVMM_CONF=own)
    for part in "backend:vmm", "divisions:[64:8,>:4]", "fraction:0.5," + own, "mb:none", text:
        assert part in ran.stdout, ran.stderr
    assert ran.stderr.count("Warning") == 1
    assert "doesn't apply max_split_size_mb in PYTORCH_ALLOC_CONF" in ran.stderr


def test_the_variable_can_be_set_after_the_import():
    code = """if True:
        import os, torch
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:native,roundup_power2_divisions:4"
        tensor = torch.empty(18 << 20, dtype=torch.uint8, device="cuda")
        print(torch.cuda.memory_allocated() >> 20)
    """
    ran = run(code, CUVMM="1")
    assert (ran.stdout, ran.stderr) == ("20\n", "")


def test_installing_works_over_pytorchs_other_backend():
    code = """if True:
        import cuvmm, pytorch
        cuvmm.torch.install()
        source = pytorch.copied(8, 1)
        graph, result = pytorch.capture(source.clone)
        graph.replay()
        print(pytorch.values(result))
        pytorch.torch.cuda.MemPool(no_split=True)
    """
    here = os.path.dirname(__file__)
    ran = run(code, PYTORCH_ALLOC_CONF="backend:cudaMallocAsync", PYTHONPATH=here)
    assert ran.stdout == "{1}\n", ran.stderr
    assert "take `backend` out" in ran.stderr


@on_any_driver
def test_a_change_at_run_time_applies_until_the_next():
    def size_of_a_block():
        before, _tensor = torch.cuda.memory_allocated(), empty(18 * MIB)
        return (torch.cuda.memory_allocated() - before) // MIB

    change = torch._C._accelerator_setAllocatorSettings
    change("roundup_power2_divisions:4,backend:native")
    with pytest.raises((RuntimeError, ValueError), match="power of 2"):
        change("roundup_power2_divisions:3")
    assert size_of_a_block() == 20
    with pytest.warns(UserWarning, match="doesn't apply max_split_size_mb"):
        change("max_split_size_mb:64,per_process_memory_fraction:0.25")
    assert (size_of_a_block(), torch.cuda.get_per_process_memory_fraction()) == (18, 0.25)
    assert "fraction:0.25" in cuvmm.settings(cuvmm.device_count() - 1)
