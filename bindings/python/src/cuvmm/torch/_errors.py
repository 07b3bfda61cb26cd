"""An error that both cuvmm's and PyTorch's handlers catch."""

import torch

from .. import _errors


class OutOfMemoryError(_errors.OutOfMemoryError, torch.OutOfMemoryError):  # type: ignore[misc]
    """What cuvmm's own calls raise under PyTorch."""


def out_of_memory(message: str) -> OutOfMemoryError:
    """Libraries that halve the batch size look for PyTorch's words."""
    return OutOfMemoryError(f"CUDA out of memory. cuvmm: {message}")
