"""Prints whether cuvmm can serve each host of this Python. It tries, as a program would."""

import contextlib
import importlib
import importlib.util
import sys
from typing import Any

HOSTS = ["torch", "cupy", "numba", "rmm", "onnxruntime", "jax"]


def verdict(name: str, host: Any) -> str:
    if name == "jax":
        has_cuda = importlib.util.find_spec("jax_plugins") is not None
        return "served under `cuvmm run`" if has_cuda else "not served: it has no CUDA plug-in"
    if importlib.util.find_spec("cuvmm") is None:
        return "not served: this Python lacks the package cuvmm"
    if name != "onnxruntime":
        importlib.import_module(f"cuvmm.{name}").install()
        return "served under CUVMM=1"
    if "CUDAExecutionProvider" in host.get_available_providers():
        return "served through cuvmm.onnxruntime.provider_options()"
    return "not served: it is built without CUDA, unlike onnxruntime-gpu"


def describe(name: str) -> str:
    if importlib.util.find_spec(name) is None:
        return "not installed"
    version = ""
    try:
        host = importlib.import_module(name)
        version = f"{host.__version__}, "
        return version + verdict(name, host)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        return f"{version}not served: {cause}"


print(f"python   {sys.executable}")
for name in HOSTS:
    with contextlib.redirect_stdout(sys.stderr):
        found = describe(name)
    print(f"  {name:<13}{found}", flush=True)
