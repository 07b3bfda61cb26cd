"""What runs in each allocator's process: one job at a time, a step at a time."""

import gc
import os
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

SETTINGS = {
    "default": "",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "expandable": "expandable_segments:True",
    "cuvmm": "",
}


@dataclass
class Run:
    result: float
    second_half: float
    requested: int
    physical: int


@dataclass
class Progress:
    steps: Iterator[Any]
    seconds: list[float]
    output: Any = None


_under_way: list[Progress] = []


def start(allocator: str, is_exact: bool, has_graphs: bool) -> list[str]:
    """Gives the names of the jobs."""
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = SETTINGS[allocator]
    import torch

    if allocator == "cuvmm":
        import cuvmm

        cuvmm.torch.install()
    if is_exact:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    from graph_jobs import GRAPH_JOBS
    from jobs import JOBS

    return list(GRAPH_JOBS if has_graphs else JOBS)


def set_limit(limit: float | None) -> None:
    import torch

    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(1.0 if limit is None else min(limit / total, 1.0))


def begin(job: str) -> None:
    import torch

    from graph_jobs import GRAPH_JOBS
    from jobs import JOBS

    random.seed(1)
    torch.manual_seed(1)
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    _under_way.append(Progress((JOBS | GRAPH_JOBS)[job](), []))


def step() -> bool:
    """Says whether there was one."""
    import torch

    [progress], began = _under_way, time.perf_counter()
    if (output := next(progress.steps, None)) is None:
        return False
    progress.output = output
    torch.cuda.synchronize()
    progress.seconds.append(time.perf_counter() - began)
    return True


def finish() -> Run:
    import torch

    seconds, result = _under_way[0].seconds, _under_way.pop().output.float().mean().item()
    stats = torch.cuda.memory_stats()
    torch.compiler.reset()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    # cudaMallocAsync counts the requested bytes as allocated.
    requested = stats["requested_bytes.all.peak"] or stats["allocated_bytes.all.peak"]
    second_half = sum(seconds[(len(seconds) + 1) // 2 :])
    return Run(result, second_half, requested, stats["reserved_bytes.all.peak"])
