"""The variable CUVMM, which puts each host on cuvmm as soon as the program has imported it."""

import contextlib
import functools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import cupy, numba, rmm
from ._devices import configure_all
from ._errors import InvalidArgumentError
from .torch import _install, _settings


def _install_in_numba() -> None:
    """Its simulator has no memory, and a manager that the user has named stays."""
    config = sys.modules["numba.cuda"].config
    if config.CUDA_MEMORY_MANAGER == "default" and not config.ENABLE_CUDASIM:
        numba.install()


# By the module that each waits for.
_INSTALLERS: dict[str, Callable[[], None]] = {
    "torch": functools.partial(_install.install_with, reads_environment=True),
    "cupy": cupy.install,
    "numba.cuda": _install_in_numba,
    "rmm": rmm.install,
}
_WORDS = {
    **{word: [] for word in ("0", "false", "off", "no", "none")},
    **{word: list(_INSTALLERS) for word in ("1", "true", "on", "yes", "all")},
    **{"torch": ["torch"], "pytorch": ["torch"], "cupy": ["cupy"]},
    **{"numba": ["numba.cuda"], "rmm": ["rmm"]},
}


def start() -> None:
    with _stopping_on_failure("start"):
        hosts = _chosen_hosts(os.environ.get("CUVMM", ""))
        if "torch" in hosts:
            # CuPy may come first, and its chunks later serve tensors.
            _install.make_chunks_exportable()
        elif hosts:
            # This reads CUVMM_CONF.
            configure_all("", are_defaults=True)
    for host in hosts & sys.modules.keys():
        _switch(host)
    if waiting := hosts - sys.modules.keys():
        sys.meta_path.insert(0, _Finder(waiting))


def _chosen_hosts(text: str) -> set[str]:
    words = re.findall(r"""[^\s,;+'"\ufeff]+""", text.lower())
    if not all(word in _WORDS for word in words):
        raise InvalidArgumentError(
            "it must be 1, 0, torch, cupy, numba or rmm, and settings go in CUVMM_CONF"
        )
    return {host for word in words for host in _WORDS[word]}


def _switch(host: str) -> None:
    with _stopping_on_failure(f"serve {host}"):
        _INSTALLERS[host]()


@contextlib.contextmanager
def _stopping_on_failure(task: str) -> Iterator[None]:
    """Programs catch the errors of an import, and would go on with another allocator."""
    try:
        yield
    except Exception as error:
        message = f"cuvmm: CUVMM is {os.environ.get('CUVMM')!r}, and cuvmm can't {task}: {error}"
        if threading.current_thread() is threading.main_thread():
            raise SystemExit(message) from None
        print(message, file=sys.stderr, flush=True)
        os._exit(1)


class _Finder:
    """Finds a host as the other finders would, and switches it once its module has run."""

    def __init__(self, hosts: set[str]) -> None:
        self._hosts, self._asking = hosts, threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Other import hooks ask all the finders too.
        if name not in self._hosts or getattr(self._asking, "is_on", False):
            return None
        self._asking.is_on = True
        try:
            finders = [it for it in sys.meta_path if hasattr(it, "find_spec")]
            spec = next(filter(None, (it.find_spec(name, path, target) for it in finders)), None)
        finally:
            self._asking.is_on = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._hosts)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, waiting: set[str]) -> None:
        self._loader, self._waiting = loader, waiting

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        host = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        with _settings.backend_hidden() if host == "torch" else contextlib.nullcontext():
            self._loader.exec_module(module)
        self._waiting.discard(host)
        _switch(host)
