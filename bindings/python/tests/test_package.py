"""The package itself, its settings, statistics and snapshots, and bad input."""

import ctypes
import importlib.metadata
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import cuvmm
from conftest import STAND_IN, build_library
from cuvmm import _library
from driver import MIB


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def has_a_driver():
    return python("import ctypes; ctypes.CDLL('libcuda.so.1')").returncode == 0


def test_importing_loads_no_host_and_hides_none():
    names = "{'torch', 'cupy', 'onnxruntime', 'numba', 'rmm', 'numpy'}"
    ran = python(f"import sys; from cuvmm import *; print({names} & {{*sys.modules, *globals()}})")
    assert (ran.stdout, ran.stderr) == ("set()\n", "")


def test_the_package_has_the_version_of_its_library_and_needs_nothing():
    assert importlib.metadata.version("cuvmm") == cuvmm.version()
    assert not importlib.metadata.requires("cuvmm")


def test_the_signatures_are_those_of_the_header():
    def kind_in_c(declaration):
        words = {
            "size_t": "word",
            "uint64_t": "word",
            "int": "int",
            "uint32_t": "half",
            "cuvmm_status": "int",
        }
        return "pointer" if "*" in declaration else words.get(declaration.split()[0], "pointer")

    def kind_in_python(kind):
        return {ctypes.c_uint64: "word", ctypes.c_int: "int", ctypes.c_uint32: "half"}.get(
            kind, "pointer"
        )

    header = re.sub("//.*", "", (cuvmm.include_dir() / "cuvmm.h").read_text())
    for name, kinds in _library.SIGNATURES.items():
        result, parameters = re.search(rf"^(.*)\b{name}\(([^)]*)\);", header, re.M).groups()
        declarations = [result, *([] if parameters == "void" else parameters.split(","))]
        assert list(map(kind_in_c, declarations)) == list(map(kind_in_python, kinds)), name


@pytest.mark.no_driver
@pytest.mark.skipif(has_a_driver(), reason="this machine has a driver")
def test_with_no_driver_each_call_says_so():
    makers = lambda: cuvmm.allocate(1), lambda: cuvmm.Pool("a"), lambda: cuvmm.Import("", [])
    for call in cuvmm.stats, cuvmm.trim, cuvmm.settings, *makers:
        with pytest.raises(cuvmm.UnavailableError, match="no CUDA driver is installed"):
            call()


@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("define", "words"),
    [
        ("-DSTUB", "the toolkit's stub, not a driver"),
        ("-DOLD", "on its fallback: driver 10.1 is older than 10.2"),
    ],
)
def test_a_stub_and_an_old_driver_are_named(define, words, tmp_path):
    os.environ["LD_LIBRARY_PATH"] = str(
        build_library(STAND_IN, tmp_path / "libcuda.so", define).parent
    )
    ran = python("from cuvmm import *; free(allocate(1 << 24)); print(trim()); Pool('a').sleep()")
    assert words in ran.stderr
    assert ran.stdout == ("" if define == "-DSTUB" else f"{16 * MIB}\n")


def test_exiting_with_live_blocks_is_clean():
    ran = python("import cuvmm, atexit; atexit.register(cuvmm.free, cuvmm.allocate(1 << 24))")
    assert (ran.returncode, ran.stderr) == (0, "")


def test_exiting_while_a_task_allocates_on_a_daemon_thread_is_clean():
    code = """if True:
        import asyncio, threading, cuvmm
        async def work():
            with cuvmm.Pool("a").use():
                while True:
                    cuvmm.free(cuvmm.allocate(8)), started.set()
        started = threading.Event()
        for _ in range(4):
            threading.Thread(target=asyncio.run, args=[work()], daemon=True).start()
        started.wait(), sum(range(3_000_000))
    """
    assert {python(code).returncode for _ in range(10)} == {0}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: cuvmm.allocate(-1), ValueError, "a size must be from 0"),
        (lambda: cuvmm.allocate(2**64 + 1), ValueError, "a size must be from 0"),
        (lambda: cuvmm.allocate(1e6), TypeError, "a size must be an integer"),
        (lambda: cuvmm.allocate(1, device=2**32), ValueError, "a device must be from 0 to 63"),
        (lambda: cuvmm.allocate(1, device="cuda:0"), TypeError, "a device must be an integer"),
        (
            lambda: cuvmm.allocate(1, device=63),
            cuvmm.UnavailableError,
            "there is no CUDA device 63",
        ),
        (lambda: cuvmm.stats(63), cuvmm.UnavailableError, "there is no CUDA device 63"),
        (lambda: cuvmm.allocate(1, stream="main"), TypeError, "a stream must be"),
        (lambda: cuvmm.free(None), TypeError, "a pointer must be an integer"),
        (lambda: cuvmm.set_limit(-1), ValueError, "a limit must be from 0"),
        (lambda: cuvmm.configure("limt:1G"), ValueError, "`limt`.*`limit`"),
        (lambda: cuvmm.configure("slack:0\0,limit:1G"), ValueError, "null character"),
        (lambda: cuvmm.save_snapshot("/absent/x"), cuvmm.FileError, "/absent/x: No such"),
        (lambda: cuvmm.onnxruntime.provider_options(None), TypeError, "a device must be"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, error, words):
    before = cuvmm.settings(), cuvmm.stats()
    with pytest.raises(error, match=words):
        call()
    assert (cuvmm.settings(), cuvmm.stats()) == before


def test_the_environment_sets_the_allocator_and_a_bad_one_can_be_mended():
    os.environ["CUVMM_CONF"] = "limit:lots"
    with pytest.raises(cuvmm.InvalidArgumentError, match="`limit` in CUVMM_CONF"):
        cuvmm.allocate(1)
    os.environ["CUVMM_CONF"] = "limit: 32 MiB"
    with pytest.raises(cuvmm.OutOfMemoryError, match=r"limit is 32\.00 MiB"):
        cuvmm.allocate(33 * MIB)
    cuvmm.configure(cuvmm.settings().replace("history:0", "history:5"))
    assert "history:5" in cuvmm.settings()


def test_the_first_call_can_choose_the_backend():
    with pytest.raises(cuvmm.InvalidArgumentError, match="`slack`"):
        cuvmm.configure("backend:vmm,slack:2")
    cuvmm.configure("backend:fallback")
    assert cuvmm.settings().startswith("backend:fallback,")
    with pytest.raises(cuvmm.InvalidArgumentError, match="comes too late"):
        cuvmm.configure("backend:vmm")


def test_looking_opens_no_device():
    os.environ["CUVMM_CONF"] = "history:7"
    before = cuvmm.settings(), cuvmm.snapshot(), cuvmm.stats(), cuvmm.trim()
    cuvmm.configure("backend:fallback")
    assert before[1]["segments"] == []
    assert cuvmm.settings() == before[0].replace("backend:vmm", "backend:fallback") != before[0]


def test_a_limit_in_bytes_needs_no_unit():
    cuvmm.set_limit(1000)
    assert ",limit:1000B," in cuvmm.settings()


def test_each_status_has_the_exception_of_its_name():
    header = (cuvmm.include_dir() / "cuvmm.h").read_text()
    statuses = re.search(r"enum cuvmm_status.*?}", header, re.S)[0]
    names = {
        int(number): name.removesuffix("_ERROR").title().replace("_", "") + "Error"
        for name, number in re.findall(r"CUVMM_(\w+) = (\d+)", statuses)
        if name not in {"OK", "INTERNAL_ERROR"}
    }
    assert {number: getattr(cuvmm, name) for number, name in names.items()} == _library._EXCEPTIONS


def test_statistics_resets_and_trim():
    assert set(cuvmm.stats().values()) == {0}
    cuvmm.free(cuvmm.allocate(64 * MIB))
    assert cuvmm.stats()["allocated_bytes.large_pool.peak"] == 64 * MIB
    cuvmm.reset_peak_stats()
    assert cuvmm.stats()["allocated_bytes.large_pool.peak"] == 0
    assert cuvmm.stats()["allocation.all.freed"] == 1
    cuvmm.reset_accumulated_stats()
    assert cuvmm.stats()["allocation.all.freed"] == 0
    assert (cuvmm.trim(target=16 * MIB), cuvmm.trim(device=0)) == (48 * MIB, 16 * MIB)


def test_a_snapshot_has_the_labels_and_any_path_will_do(tmp_path):
    cuvmm.configure("history:10")
    with cuvmm.labelled("model"), cuvmm.labelled("Gewichte ü"):
        pointer = cuvmm.allocate(MIB)
    cuvmm.free(pointer)
    calls = cuvmm.snapshot()["device_traces"][0][1:3]
    labels = [(it["action"], [frame["name"] for frame in it["frames"]]) for it in calls]
    assert labels == [("alloc", ["Gewichte ü"]), ("free_requested", [])]
    assert calls[0]["frames"][0]["filename"] == ""

    path = tmp_path / os.fsdecode(b"a \xff.pickle")
    cuvmm.save_snapshot(path)
    assert pickle.loads(path.read_bytes()) == cuvmm.snapshot()


@pytest.mark.parametrize(("compiler", "standard"), [("cc", "c99"), ("c++", "c++11")])
def test_a_c_program_uses_the_header(compiler, standard, tmp_path):
    source, folder = Path(__file__).with_name("program.c"), cuvmm.library_path().parent
    command = [compiler, f"-std={standard}", "-Wall", "-Wextra", "-pedantic", "-Werror", source]
    command += [f"-I{cuvmm.include_dir()}", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lcuvmm"]
    subprocess.run([*command, "-o", tmp_path / "program"], check=True)
    ran = subprocess.run([tmp_path / "program"], capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, "done\n", "")
