"""Puts the C library and the command into the wheel, and their source into the sdist."""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The oldest glibc that the wheel runs on, which is also PyTorch's. Zig links against its symbols.
GLIBC = "2.28"
LICENCES = ["LICENSE-APACHE", "LICENSE-MIT"]
# Cargo also wants to find the targets that its manifest names.
RUST_SOURCE = [
    *["Cargo.toml", "Cargo.lock", ".cargo/config.toml", "README.md", *LICENCES],
    *["build.rs", "src", "bindings/c", "bindings/run", "examples", "tests", "benches/peers"],
    *[f"benches/{name}.rs" for name in ["growth", "idle", "inspection", "patterns"]],
]


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        workspace = root / "rust" if (root / "rust").is_dir() else root.parents[1]
        if self.target_name == "sdist":
            files = {workspace / name: f"rust/{name}" for name in RUST_SOURCE}
        else:
            files = {workspace / name: f"cuvmm/{name}" for name in LICENCES}
            library, forwarder, command = build_all(workspace)
            files[library] = "cuvmm/lib/libcuvmm.so"
            files[forwarder] = "cuvmm/lib/libcuvmm.so.1"
            build_data["shared_scripts"][str(command)] = "cuvmm"
            files[workspace / "bindings/c/include/cuvmm.h"] = "cuvmm/include/cuvmm.h"
            tag = f"py3-none-manylinux_{GLIBC.replace('.', '_')}_{platform.machine()}"
            build_data.update(pure_python=False, tag=tag)
        if version == "editable":
            # The package is then imported from `src`.
            for source, target in files.items():
                (root / "src" / target).parent.mkdir(exist_ok=True)
                # Writing over a library crashes the processes that have it loaded.
                (root / "src" / target).unlink(missing_ok=True)
                shutil.copy(source, root / "src" / target)
            build_data["force_include_editable"][str(root / "src/cuvmm.pth")] = "cuvmm.pth"
        else:
            build_data["force_include"].update({str(key): to for key, to in files.items()})


def build_all(workspace: Path) -> tuple[Path, Path, Path]:
    """Gives the library, its forwarder and the command."""
    if platform.libc_ver()[0] != "glibc":
        raise RuntimeError("the Python package of cuvmm is only for Linux with glibc")
    if shutil.which("cargo") is None:
        raise RuntimeError("building cuvmm needs Rust, and `cargo` is not on the PATH")
    # The command could build this copy itself, but would compile all that the two share again.
    built = build(workspace, "libcuvmm.so", "--package=cuvmm-c --features=run")
    preloaded = str(shutil.copy2(built, built.with_name("libcuvmm-run.so")))
    command = build(workspace, "cuvmm", "--bin=cuvmm --features=cli", CUVMM_RUN_LIBRARY=preloaded)
    library = build(workspace, "libcuvmm.so", "--package=cuvmm-c")
    return library, build_forwarder(Path(preloaded)), command


def build(workspace: Path, name: str, flags: str, **variables: str) -> Path:
    command = ["cargo-zigbuild", "zigbuild", "--release", "--locked", *flags.split()]
    command.append(f"--target={platform.machine()}-unknown-linux-gnu.{GLIBC}")
    command.append("--message-format=json-render-diagnostics")
    # Without build isolation, this Python's programs need not be on the PATH.
    path = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    variables.update(PATH=path, CARGO_ZIGBUILD_PYTHON_PATH=sys.executable)
    output = subprocess.check_output(command, cwd=workspace, env={**os.environ, **variables})
    built = [it for line in output.splitlines() for it in json.loads(line).get("filenames", [])]
    return next(Path(it) for it in built if Path(it).name == name)


def build_forwarder(unversioned: Path) -> Path:
    """A wheel can't hold a symbolic link, so the file with the soname is an empty library that
    needs the real one beside it. `unversioned` is any library whose soname is `libcuvmm.so`."""
    forwarder = unversioned.with_name("libcuvmm-forwarder.so")
    flags = ["-shared", "-nostdlib", "-Wl,-soname,libcuvmm.so.1,--no-as-needed,-z,noexecstack"]
    # A run path of the old kind comes before LD_LIBRARY_PATH.
    flags.append("-Wl,--disable-new-dtags,-rpath,$ORIGIN")
    subprocess.check_call(["cc", *flags, unversioned, "-o", forwarder])
    return forwarder
