"""C code and the package share one allocator, by either of the library's names."""

import ctypes
import os
import shutil
import subprocess
import sys

import pytest

import cuvmm
from conftest import build_library
from driver import MIB, stat
from test_run import run

NAMES = ["libcuvmm.so", "libcuvmm.so.1"]
SOURCE = """#include <cuvmm.h>
extern "C" void take() { cuvmm_allocate(0, 1 << 20, nullptr); }"""


def plug_in(folder, name, found_in):
    """A library that needs cuvmm by this name, as linking to a release with that soname gives."""
    folder.mkdir()
    (folder / "take.cpp").write_text(SOURCE)
    flags = [f"-I{cuvmm.include_dir()}", f"-Wl,--no-as-needed,-rpath,{found_in}"]
    stub = build_library(os.devnull, folder / name)
    return str(build_library(folder / "take.cpp", folder / "libtake.so", *flags, stub))


@pytest.fixture(params=["the package's", "its own"])
def found_in(request, tmp_path):
    if request.param == "the package's":
        return cuvmm.library_path().parent
    shutil.copy(cuvmm.library_path(), tmp_path / "libcuvmm.so.1")
    (tmp_path / "libcuvmm.so").symlink_to("libcuvmm.so.1")
    return tmp_path


def test_the_soname_is_versioned():
    tags = subprocess.check_output(["readelf", "--dynamic", cuvmm.library_path()], text=True)
    assert "soname: [libcuvmm.so.1]" in tags


def test_no_library_makes_the_stack_executable():
    """glibc 2.41 refuses to load one that does."""
    os.environ.pop("LD_PRELOAD", None)
    code = "import cuvmm; cuvmm.version(); print(open('/proc/self/maps').read())"
    alone = subprocess.check_output([sys.executable, "-c", code], text=True)
    for maps in alone, run(sys.executable, "-c", code).stdout:
        assert [it.split()[1] for it in maps.splitlines() if "[stack]" in it] == ["rw-p"]


def test_a_copy_of_the_library_that_is_already_loaded_is_shared(tmp_path):
    other = ctypes.CDLL(shutil.copy(cuvmm.library_path(), tmp_path))
    other.cuvmm_ort_alloc(ctypes.c_size_t(MIB))
    assert stat("requested_bytes") == MIB


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("first", ["C", "Python"])
def test_they_share_whichever_loads_first(name, first, found_in, tmp_path):
    path = plug_in(tmp_path / "plug-in", name, found_in)
    if first == "Python":
        cuvmm.version()
    ctypes.CDLL(path).take()
    cuvmm.allocate(2 * MIB)
    assert stat("requested_bytes") == 3 * MIB


@pytest.mark.parametrize("name", NAMES)
def test_they_share_under_the_command(name, found_in, tmp_path):
    os.environ.pop("LD_PRELOAD", None)
    code = """if True:
        import ctypes, cuvmm, driver, os, sys
        ctypes.CDLL(sys.argv[1], os.RTLD_DEEPBIND).take()
        ctypes.CDLL(sys.argv[2]).cuvmm_ort_alloc(ctypes.c_size_t(2 << 20))
        cuvmm.allocate(4 << 20)
        print(driver.stat("requested_bytes") >> 20)
    """
    path = plug_in(tmp_path / "plug-in", name, found_in)
    ran = run("--report", sys.executable, "-c", code, path, name)
    assert ran.stdout == "7\n", ran.stderr
    assert "peak requested 7.0 MiB" in ran.stderr
