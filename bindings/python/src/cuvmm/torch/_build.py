"""Compiling the C++ class, once for each build of PyTorch, whose virtual functions vary."""

import contextlib
import ctypes
import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from .._errors import Error
from .._library import include_dir, library_path

SOURCES = Path(__file__).parent
TORCH = Path(torch.__file__).parent
SYSTEM_HEADERS = Path("/usr/include")


def torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in torch.__version__.split(".")[:2])


def load() -> ctypes.CDLL:
    with contextlib.ExitStack() as stack:
        name = f"torch-{_fingerprint()}.so"
        with contextlib.suppress(OSError, RuntimeError):
            return ctypes.CDLL(str(_cache() / name))
        built = _writable_folder(stack) / name
        # The ranks of a job all start at once, and only one need compile.
        with contextlib.suppress(OSError):
            fcntl.flock(stack.enter_context(built.with_suffix(".lock").open("a")), fcntl.LOCK_EX)
            return ctypes.CDLL(str(built))
        try:
            with tempfile.TemporaryDirectory(dir=built.parent) as scratch:
                _compile(Path(scratch, name))
                # Loading a file that a crash has cut short would kill the process.
                with Path(scratch, name).open("rb") as file:
                    os.fsync(file.fileno())
                os.replace(Path(scratch, name), built)
            return ctypes.CDLL(str(built))
        except OSError as error:
            raise Error(f"cuvmm's class for PyTorch can't be built or loaded: {error}") from None


def _cache() -> Path:
    """It raises a RuntimeError for a user with no home."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return base.absolute() / "cuvmm"


def _writable_folder(stack: contextlib.ExitStack) -> Path:
    with contextlib.suppress(OSError, RuntimeError):
        _cache().mkdir(parents=True, exist_ok=True)
        if os.access(_cache(), os.W_OK):
            return _cache()
    return Path(stack.enter_context(tempfile.TemporaryDirectory()))


def _fingerprint() -> str:
    build = torch.__version__, torch.version.git_version, torch.version.cuda, platform.machine()
    digest = hashlib.sha256(repr((build, platform.libc_ver(), _flags())).encode())
    for source in [*sorted(SOURCES.glob("*.[ch]pp")), include_dir() / "cuvmm.h"]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _flags() -> list[str]:
    return [
        "-std=c++20" if torch_version() >= (2, 12) else "-std=c++17",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *["-O2", "-shared", "-fPIC"],
    ]


def _compile(output: Path) -> None:
    command = [*_compiler(), *_flags(), str(SOURCES / "allocator.cpp"), "-o", str(output)]
    command += [f"-I{include_dir()}"]
    command += [f"-isystem{folder}" for folder in [TORCH / "include", *_cuda_headers()]]
    command += [f"-L{library_path().parent}", f"-L{TORCH / 'lib'}"]
    command += ["-lcuvmm", "-lc10", "-lc10_cuda", "-ltorch_cpu", "-ltorch_cuda"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        raise Error(
            f"cuvmm's class for PyTorch {torch.__version__} didn't compile.\n"
            f"{shlex.join(command)}\n{done.stderr[:4000]}"
        )


def _compiler() -> list[str]:
    need = "cuvmm.torch.install() needs a C++ compiler the first time"
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise Error(f"{need}, and CXX is not a command: {error}") from None
    if chosen and shutil.which(chosen[0]) is None:
        raise Error(f"{need}, and CXX names {chosen[0]!r}, which was not found")
    usual = [name for name in ("g++", "c++", "clang++") if shutil.which(name)]
    if not chosen and not usual:
        raise Error(f"{need}, and found none: install g++, or set CXX")
    return chosen or usual[:1]


def _cuda_headers() -> list[Path]:
    """pip's CUDA runtime leaves out the folder `crt`, which Triton has."""
    major = str(torch.version.cuda).split(".")[0]
    in_packages = [f"nvidia/cu{major}", "nvidia/cuda_runtime", "nvidia/cuda_nvcc"]
    in_packages.append("triton/backends/nvidia")
    roots = [Path(site, name) for name in in_packages for site in [str(TORCH.parent), *sys.path]]
    roots += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    roots += [Path(sys.prefix, "targets", f"{platform.machine()}-linux"), Path("/usr/local/cuda")]
    folders = [root / "include" for root in roots] + [SYSTEM_HEADERS]
    found = []
    for header in "cuda.h", "cuda_runtime_api.h", "crt/host_defines.h":
        folder = next((folder for folder in folders if os.path.isfile(folder / header)), None)
        if folder is None:
            raise Error(f"cuvmm.torch.install() can't find CUDA's {header}: set CUDA_HOME")
        found.append(folder)
    # Naming the compiler's own folder would upset its order.
    return [folder for folder in dict.fromkeys(found) if folder != SYSTEM_HEADERS]
