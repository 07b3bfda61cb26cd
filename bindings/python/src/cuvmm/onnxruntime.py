"""cuvmm under ONNX Runtime's CUDA provider."""

import ctypes

from ._arguments import MAX_DEVICES, as_unsigned
from ._library import last_failure, library

__all__ = ["provider_options"]


def provider_options(device_id: int = 0) -> dict[str, str]:
    """The options for `CUDAExecutionProvider`, to which you can add your own.

    For another device call this again: the allocating function is bound to this one.
    """
    device = as_unsigned(device_id, "a device", MAX_DEVICES - 1)
    if (alloc := library().cuvmm_ort_alloc_for(device)) is None:
        raise last_failure()
    return {
        "device_id": str(device),
        "gpu_external_alloc": str(alloc),
        "gpu_external_free": _address_of("cuvmm_ort_free"),
        "gpu_external_empty_cache": _address_of("cuvmm_ort_empty_cache"),
    }


def _address_of(function: str) -> str:
    return str(ctypes.cast(library()[function], ctypes.c_void_p).value)
