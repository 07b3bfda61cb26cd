"""One CUDA memory allocator for each device, under PyTorch, CuPy, Numba, RMM and ONNX Runtime.

Set CUVMM=1, or start at `cuvmm.torch.install()`, its like for the next three hosts, and
`cuvmm.onnxruntime.provider_options()`. Importing this loads none of those hosts, and no driver.

A `device` of None is that of the thread's CUDA context, or 0 if it has none.
"""

from . import _switch

# The hosts stay out of `__all__`, so that `import *` doesn't hide the real ones.
from . import cupy as cupy
from . import numba as numba
from . import onnxruntime as onnxruntime
from . import rmm as rmm
from . import torch as torch
from ._blocks import (
    BlockInfo,
    allocate,
    describe,
    forget_stream,
    free,
    introduce_stream,
    record_stream,
    set_cold,
)
from ._devices import (
    allow_peer,
    configure,
    device_count,
    fallback_reason,
    ignored_settings,
    rebalance,
    set_limit,
    settings,
    trim,
)
from ._errors import (
    AsleepError,
    CaptureConflictError,
    DriverError,
    Error,
    FileError,
    InvalidArgumentError,
    OutOfMemoryError,
    UnavailableError,
)
from ._growable import Growable
from ._inspection import (
    breakdown,
    labelled,
    reset_accumulated_stats,
    reset_peak_stats,
    save_snapshot,
    snapshot,
    stats,
)
from ._library import include_dir, library_path, version
from ._pools import Pool
from ._sharing import Export, Import

__all__ = [
    "AsleepError",
    "BlockInfo",
    "CaptureConflictError",
    "DriverError",
    "Error",
    "Export",
    "FileError",
    "Growable",
    "Import",
    "InvalidArgumentError",
    "OutOfMemoryError",
    "Pool",
    "UnavailableError",
    "allocate",
    "allow_peer",
    "breakdown",
    "configure",
    "describe",
    "device_count",
    "fallback_reason",
    "forget_stream",
    "free",
    "ignored_settings",
    "include_dir",
    "introduce_stream",
    "labelled",
    "library_path",
    "rebalance",
    "record_stream",
    "reset_accumulated_stats",
    "reset_peak_stats",
    "save_snapshot",
    "set_cold",
    "set_limit",
    "settings",
    "snapshot",
    "stats",
    "trim",
    "version",
]

_switch.start()
