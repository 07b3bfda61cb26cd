"""Puts the C library and its header into the wheel, and their source into the sdist."""

import json
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LICENCES = ["LICENSE-APACHE", "LICENSE-MIT"]
# Cargo also wants to find the targets that its manifest names.
RUST_SOURCE = [
    *["Cargo.toml", "Cargo.lock", ".cargo/config.toml", "README.md", *LICENCES],
    *["src", "bindings/c", "examples", "tests", "benches/peers"],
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
            files[build_library(workspace)] = "cuvmm/lib/libcuvmm.so"
            files[workspace / "bindings/c/include/cuvmm.h"] = "cuvmm/include/cuvmm.h"
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data.update(pure_python=False, tag=f"py3-none-{platform}")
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


def build_library(workspace: Path) -> Path:
    if shutil.which("cargo") is None:
        raise RuntimeError("building cuvmm needs Rust, and `cargo` is not on the PATH")
    command = ["cargo", "build", "--release", "--locked", "--package", "cuvmm-c"]
    command.append("--message-format=json-render-diagnostics")
    output = subprocess.run(command, cwd=workspace, stdout=subprocess.PIPE, check=True).stdout
    built = [name for line in output.splitlines() for name in json.loads(line).get("filenames", [])]
    libraries = [Path(name) for name in built if Path(name).name == "libcuvmm.so"]
    if not libraries:
        raise RuntimeError("the Python package of cuvmm is for Linux only")
    return libraries[0]
