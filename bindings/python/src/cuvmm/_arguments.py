"""Checking what goes to C. ctypes would wrap a number and cut a text short without a word."""

import operator
from collections.abc import Mapping
from typing import Any, SupportsIndex

from ._errors import InvalidArgumentError

SIZE_MAX = 2**64 - 1
CURRENT_DEVICE = -1
MAX_DEVICES = 64


def as_unsigned(value: SupportsIndex, name: str, most: int = SIZE_MAX) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, and is {value!r}") from None
    if not 0 <= number <= most:
        raise InvalidArgumentError(f"{name} must be from 0 to {most}, and is {number}")
    return number


def as_choice(value: object, name: str, choices: Mapping[Any, int]) -> int:
    if value not in list(choices):
        known = " or ".join(map(repr, choices))
        raise InvalidArgumentError(f"{name} must be {known}, and is {value!r}")
    return choices[value]


def as_device(device: SupportsIndex | None) -> int:
    return CURRENT_DEVICE if device is None else as_unsigned(device, "a device", MAX_DEVICES - 1)


def as_stream(stream: object) -> int:
    """A handle, None for the legacy stream, or a stream of PyTorch, CuPy or cuda.core."""
    if stream is None:
        return 0
    if isinstance(stream, SupportsIndex):
        return as_unsigned(stream, "a stream's handle")
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    # CuPy before 14.
    if hasattr(stream, "ptr") and hasattr(stream, "wait_event"):
        return int(stream.ptr)
    raise TypeError(f"a stream must be a handle or have `__cuda_stream__`, and is {stream!r}")


def as_text(text: str, name: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a str, and is {text!r}")
    return without_nul(text.encode(errors="backslashreplace"), name)


def without_nul(text: bytes, name: str) -> bytes:
    if b"\0" in text:
        raise InvalidArgumentError(f"{name} has a null character")
    return text
