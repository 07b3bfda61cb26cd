"""PyTorch's own settings for its allocator, in the environment and at run time."""

import contextlib
import os
import re
import warnings
from collections.abc import Callable, Iterator

from .._devices import configure_all

# PyTorch reads the first of these that is set.
VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"

# Each new text puts these back to their defaults, unless it has them.
_RESETS = {"roundup_power2_divisions": "1", "garbage_collection_threshold": "none"}
_APPLIED = {*_RESETS, "per_process_memory_fraction"}
_CHOICE_OF_BACKEND = {"backend", "expandable_segments"}

# The commas in a list are inside its brackets.
_ITEM = re.compile(r"(?:\[[^]]*\]|[^,])+")


class Settings:
    """Hands each text to PyTorch, for its pinned memory, and its limits and rounding to cuvmm."""

    def __init__(self, tell_pytorch: Callable[[str], object], *, reads_environment: bool) -> None:
        self._tell_pytorch, self._reads_environment = tell_pytorch, reads_environment
        self._environment, self._is_settled = "", False
        self._keys_in_force: set[str] = set()

    def read_environment(self) -> None:
        """PyTorch can't read `backend` once cuvmm is in place, so this first comes before that."""
        name = next((name for name in VARIABLES if name in os.environ), VARIABLES[0])
        text = os.environ.get(name, "")
        with backend_hidden():
            self._tell_pytorch(_without_backend(text))
        if text != self._environment:
            if self._reads_environment:
                self._apply(text, name, are_defaults=True)
            elif text:
                why = f"cuvmm doesn't read {name}: put its settings in CUVMM_CONF, or set CUVMM=1"
                warnings.warn(why, stacklevel=3)
        self._environment = text

    def settle(self) -> None:
        """A program may set the variable after it has imported PyTorch, until PyTorch needs it."""
        if not self._is_settled:
            self._is_settled = True
            self.read_environment()

    def change(self, text: str) -> None:
        self.settle()
        self._tell_pytorch(_without_backend(text) if isinstance(text, str) else text)
        self._apply(text, "PyTorch's settings", are_defaults=False)

    def _apply(self, text: str, source: str, *, are_defaults: bool) -> None:
        items = {_key(item): item for item in _ITEM.findall(text) if item.strip()}
        if others := sorted(items.keys() - _APPLIED - _CHOICE_OF_BACKEND):
            why = f"cuvmm doesn't apply {', '.join(others)} in {source} to device memory"
            warnings.warn(why, stacklevel=4)
        keys = items.keys() & _APPLIED
        configure_all(",".join(items[key] for key in keys), are_defaults=are_defaults)
        dropped = (self._keys_in_force - keys) & _RESETS.keys()
        configure_all(",".join(f"{key}:{_RESETS[key]}" for key in dropped), are_defaults=True)
        self._keys_in_force = keys


@contextlib.contextmanager
def backend_hidden() -> Iterator[None]:
    """PyTorch chooses its backend as it loads, and later insists on finding that one."""
    texts = {name: os.environ[name] for name in VARIABLES if "backend" in os.environ.get(name, "")}
    os.environ.update({name: _without_backend(text) for name, text in texts.items()})
    try:
        yield
    finally:
        os.environ.update(texts)


def _without_backend(text: str) -> str:
    return ",".join(item for item in _ITEM.findall(text) if _key(item) != "backend")


def _key(item: str) -> str:
    return item.partition(":")[0].strip()
