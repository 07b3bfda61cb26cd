"""Seeing where the memory is."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ._arguments import as_device, as_text, without_nul
from ._library import check, library, visit_stats
from ._scopes import scope


def stats(device: int | None = None) -> dict[str, int]:
    """The statistics of all hosts together, under the names of `torch.cuda.memory_stats()`."""
    return visit_stats(library().cuvmm_visit_stats, as_device(device))


def breakdown(device: int | None = None) -> dict[str, int]:
    """Where the physical memory is now. Each byte is in one entry."""
    return visit_stats(library().cuvmm_visit_breakdown, as_device(device))


def reset_peak_stats(device: int | None = None) -> None:
    """Sets the peak of every statistic to its current value."""
    check(library().cuvmm_reset_peak_stats(as_device(device)))


def reset_accumulated_stats(device: int | None = None) -> None:
    """Sets every total to 0."""
    check(library().cuvmm_reset_accumulated_stats(as_device(device)))


def save_snapshot(path: str | os.PathLike[str], *, device: int | None = None) -> None:
    """Writes a snapshot in PyTorch's format, for its viewer and for `cuvmm replay`."""
    encoded = without_nul(os.fsencode(path), "the path")
    check(library().cuvmm_save_snapshot(as_device(device), encoded))


def snapshot(device: int | None = None) -> dict[str, Any]:
    """What `save_snapshot` would write."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "snapshot.pickle")
        save_snapshot(path, device=device)
        return dict(pickle.loads(path.read_bytes()))


@contextlib.contextmanager
def labelled(label: str) -> Iterator[None]:
    """Names this thread's allocations and frees in snapshots. That takes the setting `history`.

    In a coroutine it names only those of the task, and of the tasks that it starts.
    """
    with scope(library().cuvmm_python_label, as_text(label, "a label")):
        yield
