"""What `cuvmm info` says of the hosts."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import pytest

SCRIPTS = Path(sysconfig.get_path("scripts"))


def info(folder):
    done = subprocess.run([SCRIPTS / "cuvmm", "info"], cwd=folder, capture_output=True, check=True)
    lines = done.stdout.decode().partition("\n\npython ")[2].splitlines()
    return lines[0].strip(), dict(line.split(maxsplit=1) for line in lines[1:])


def test_each_host_is_served_or_has_its_reason(tmp_path, monkeypatch):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("cupy")
    (tmp_path / "jax.py").write_text("raise SystemExit('the working directory was searched')")
    monkeypatch.setenv("PATH", str(SCRIPTS), prepend=":")
    for name, value in {"XDG_CACHE_HOME": tmp_path, "CXX": "absent++", "CUVMM": 1}.items():
        monkeypatch.setenv(name, str(value))
    python, hosts = info(tmp_path)
    assert python == str(SCRIPTS / "python3")
    assert hosts["torch"].startswith(f"{torch.__version__}, not served: ")
    assert "needs a C++ compiler" in hosts["torch"]
    assert hosts["cupy"].endswith(", served under CUVMM=1")
    assert (hosts["jax"] == "not installed") == (importlib.util.find_spec("jax") is None)


def test_no_python_is_no_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert info(tmp_path)[0].startswith("none, because `python3` can't be run")
