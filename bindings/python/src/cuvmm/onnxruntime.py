"""cuvmm under ONNX Runtime's CUDA provider."""

import ctypes
import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

from ._arguments import MAX_DEVICES, as_unsigned
from ._library import library, non_null

__all__ = ["provider_options"]


def provider_options(device_id: int = 0) -> dict[str, str]:
    """The options for `CUDAExecutionProvider`, to which you can add your own.

    For another device call this again: the allocating function is bound to this one.
    """
    device = as_unsigned(device_id, "a device", MAX_DEVICES - 1)
    alloc = non_null(library().cuvmm_ort_alloc_for(device))
    _keep_values_on_their_devices()
    return {
        "device_id": str(device),
        "gpu_external_alloc": str(alloc),
        "gpu_external_free": _address_of("cuvmm_ort_free"),
        "gpu_external_empty_cache": _address_of("cuvmm_ort_empty_cache"),
    }


def _address_of(function: str) -> str:
    return str(ctypes.cast(library()[function], ctypes.c_void_p).value)


@functools.cache
def _keep_values_on_their_devices() -> None:
    """ONNX Runtime makes the values of every device with the last provider's function."""
    try:
        host = importlib.import_module("onnxruntime")
    except ImportError:
        return
    for name in "ortvalue_from_numpy", "ortvalue_from_shape_and_type":
        setattr(host.OrtValue, name, classmethod(_on_device(getattr(host.OrtValue, name).__func__)))
    host.SparseTensor.to_cuda = _on_device(host.SparseTensor.to_cuda)


def _on_device(method: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(method)

    @functools.wraps(method)
    def on_device(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        if "ort_device" in given:
            device = given["ort_device"].device_id()
        elif given.get("device_type", "cpu") != "cpu":
            device = given.get("device_id", 0)
        else:
            return method(*arguments, **options)
        earlier = library().cuvmm_python_ort_device(device)
        try:
            return method(*arguments, **options)
        finally:
            library().cuvmm_python_ort_device(earlier)

    return on_device
