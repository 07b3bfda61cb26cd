"""Each test runs in a child of a process that has not started CUDA, so it has a new allocator.

With --gpu the driver is the real one. Without, it is the stand-in.
"""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import tempfile
import traceback
from pathlib import Path

import pytest

SECONDS_FOR_A_TEST = 300
STAND_IN = "../../../src/cli/stand_in/driver.cpp"
STAND_IN_FOLDER = pytest.StashKey[Path]()


def build_library(source, built, *options):
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", f"-Wl,-soname,{built.name}"]
    command = ["c++", *flags, "-xc++", Path(__file__).parent / source, "-xnone", *options]
    subprocess.run([*command, "-o", built], check=True)
    return built


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use the real driver")


def pytest_configure(config):
    """The stand-in's runtime must be there before PyTorch is. A test gets its driver by loading the
    two libraries that have the driver's names."""
    if not config.getoption("--gpu"):
        scratch = tempfile.TemporaryDirectory()
        config.add_cleanup(scratch.cleanup)
        folder = config.stash[STAND_IN_FOLDER] = Path(scratch.name)
        whole = build_library("stand_in_runtime.cpp", folder / "libstand_in.so")
        for name in "libcuda.so", "libcuda.so.1":
            build_library(
                os.devnull, folder / name, "-Wl,--no-as-needed", whole, "-Wl,-rpath,$ORIGIN"
            )
        ctypes.CDLL(str(whole), ctypes.RTLD_GLOBAL)


def pytest_runtest_setup(item):
    has_gpu = item.config.getoption("--gpu")
    if item.get_closest_marker("gpu") and not has_gpu:
        pytest.skip("needs --gpu")
    if has_gpu and (item.get_closest_marker("stand_in") or item.get_closest_marker("no_driver")):
        pytest.skip("is not for the real driver")


@pytest.fixture(scope="session")
def stand_in(pytestconfig):
    return (
        None
        if pytestconfig.getoption("--gpu")
        else pytestconfig.stash[STAND_IN_FOLDER] / "libcuda.so"
    )


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def environment(request, stand_in, cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    for name in "CUVMM", "CUVMM_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        monkeypatch.delenv(name, raising=False)
    if stand_in and not request.node.get_closest_marker("no_driver"):
        monkeypatch.setenv("LD_LIBRARY_PATH", str(stand_in.parent), prepend=":")
        monkeypatch.setenv("LD_PRELOAD", str(stand_in.with_name("libstand_in.so")))
        return stand_in
    return None


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    test, stand_in = pyfuncitem.obj, pyfuncitem.funcargs["environment"]
    pyfuncitem.obj = lambda **arguments: _in_a_child(lambda: test(**arguments), stand_in)
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


def _in_a_child(test, stand_in):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if (child := os.fork()) == 0:
        try:
            signal.alarm(SECONDS_FOR_A_TEST)
            if stand_in:
                for name in stand_in, f"{stand_in}.1":
                    ctypes.CDLL(str(name))
            test()
            sender.send(None)
        except BaseException:
            sender.send(traceback.format_exc()[-8000:])
        finally:
            os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    is_whole = code == 0 and receiver.poll()
    failure = receiver.recv() if is_whole else f"the test's process ended with {code}"
    if failure:
        pytest.fail(failure, pytrace=False)
