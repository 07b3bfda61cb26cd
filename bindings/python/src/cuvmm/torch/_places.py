"""Naming the place that a tensor was allocated in, for the error when memory runs out."""

import ctypes
import os
import sys
from types import CodeType
from typing import Any

Namer = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.py_object), ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t
)


def _name_place(stack: Any, depth: int, name: int, most: int) -> None:
    """Writes the innermost function that is not PyTorch's own. `name` has `most` zero bytes."""
    own = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    codes: list[CodeType] = stack[:depth]
    code = next((it for it in codes if not it.co_filename.startswith(own)), codes[0])
    text = f"{code.co_name!r} at {code.co_filename}:{code.co_firstlineno}"
    encoded = text.encode(errors="backslashreplace")[: most - 1]
    ctypes.memmove(name, encoded, len(encoded))


name_place = Namer(_name_place)
