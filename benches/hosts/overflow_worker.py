"""What runs in the two processes of overflow.py."""

import functools
import itertools
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import worker

MIB = 1 << 20
MANAGED = """
extern "C" int cuMemAllocManaged(void**, unsigned long, unsigned);
extern "C" int cuMemFree_v2(void*);
extern "C" void* take(unsigned long bytes, int, void*) {
  void* pointer;
  return cuMemAllocManaged(&pointer, bytes, 1) == 0 ? pointer : nullptr;
}
extern "C" void give(void* pointer, unsigned long, int, void*) { cuMemFree_v2(pointer); }
"""


class Steps(NamedTuple):
    seconds: list[float]
    result: float
    peak: int
    on_host: int = 0
    pinning: float = 0


def start(allocator: str, is_exact: bool) -> None:
    worker.start(allocator, is_exact, has_graphs=False)
    import torch

    torch.utils.deterministic.fill_uninitialized_memory = False


def names() -> list[str]:
    from jobs import JOBS

    return list(JOBS)


def timed(job: str, between: Callable[[], object] = lambda: None) -> Iterator[float]:
    """`between` comes after each step, and counts towards it."""
    worker.begin(job)
    while (began := time.perf_counter()) and worker.step():
        between()
        yield time.perf_counter() - began


def on_cuvmm(job: str, peak: int = 0, limit: int | None = None, rebalances: bool = False) -> Steps:
    """The host's chunks are made first, and timed apart. To rebalance, it marks as much of the
    optimizer's state as the limit lacks."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    import cuvmm

    def mark(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # A step passes over the first moments fewer times than over the second.
        named = [item for own in optimizer.state.values() for item in own.items()]
        state = [tensor for _, tensor in sorted(named, key=lambda item: item[0])]
        left = peak - (limit or 0) if rebalances else 0
        for tensor in (it for it in state if it.is_cuda and it.nbytes >= 4 * MIB):
            if left > 0:
                cuvmm.set_cold(tensor.untyped_storage().data_ptr())
                left -= tensor.nbytes

    cuvmm.configure(f"limit:{limit or 'none'},overflow:16GiB")
    began = time.perf_counter()
    cuvmm.free(cuvmm.allocate(peak))
    pinning = time.perf_counter() - began
    with register_optimizer_step_post_hook(mark):
        seconds = list(timed(job, cuvmm.rebalance) if rebalances else timed(job))
    on_host, run = cuvmm.stats()["overflow_bytes.peak"], worker.finish()
    return Steps(seconds, run.result, run.requested, on_host, pinning)


def spike() -> tuple[list[float], float, list[float]]:
    """One step has a tenth of the job's memory less."""
    import torch

    import cuvmm

    peak = on_cuvmm("gpt2_train").peak
    cuvmm.configure(f"limit:{peak * 105 // 100}")
    steps = timed("gpt2_train")
    before = list(itertools.islice(steps, 7))[3:]
    ballast = torch.empty(peak // 10, dtype=torch.uint8, device="cuda")
    during = next(steps)
    del ballast
    after = list(steps)
    assert cuvmm.stats()["overflow_bytes.peak"] > 0
    worker.finish()
    return before, during, after


@functools.cache
def managed_allocator() -> Any:
    import torch

    with tempfile.NamedTemporaryFile(suffix=".so") as built:
        command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-l:libcuda.so.1", "-o", built.name]
        subprocess.run(command, input=MANAGED, text=True, check=True)
        return torch.cuda.memory.CUDAPluggableAllocator(built.name, "take", "give")


def on_managed(job: str, limit: int, most_seconds: float) -> Steps:
    """PyTorch's caching allocator over managed memory. It stops once the time has passed."""
    import torch

    ballast = torch.empty(torch.cuda.mem_get_info()[0] - limit, dtype=torch.uint8, device="cuda")
    pool, seconds = torch.cuda.MemPool(managed_allocator().allocator()), []
    # Unlike `use_mem_pool`, this takes in the thread of the backward pass.
    torch._C._cuda_beginAllocateToPool(0, pool.id)
    for step in timed(job):
        seconds.append(step)
        if sum(seconds) > most_seconds:
            break
    torch._C._cuda_endAllocateToPool(0, pool.id)
    torch._C._cuda_releasePool(0, pool.id)
    run = worker.finish()
    del ballast, pool
    torch.cuda.empty_cache()
    return Steps(seconds, run.result, run.requested)
