"""Runs the seven jobs under four allocators, and prints their results, memory and speed.

Each allocator has a process of its own. They take turns at each job, so that they all meet the same
state of the machine.
"""

import argparse
import gc
import json
import multiprocessing
import os
import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass

MIB = 1 << 20
SETTINGS = {
    "default": "",
    "expandable": "expandable_segments:True",
    "cudaMallocAsync": "backend:cudaMallocAsync",
    "cuvmm": "",
}


@dataclass
class Run:
    result: float
    seconds: float
    second_half: float
    requested: int
    physical: int


def start(allocator: str) -> list[str]:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = SETTINGS[allocator]
    if allocator == "cuvmm":
        import cuvmm

        cuvmm.torch.install()
    from jobs import JOBS

    return list(JOBS)


def run(job: str) -> Run:
    import torch

    from jobs import JOBS

    random.seed(1)
    torch.manual_seed(1)
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    marks = [time.perf_counter()]
    for output in JOBS[job]():  # noqa: B007
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
    result, stats = output.float().mean().item(), torch.cuda.memory_stats()

    del output
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    # cudaMallocAsync counts the requested bytes as allocated.
    requested = stats["requested_bytes.all.peak"] or stats["allocated_bytes.all.peak"]
    times = marks[-1] - marks[0], marks[-1] - marks[len(marks) // 2]
    return Run(result, *times, requested, stats["reserved_bytes.all.peak"])


def print_table(title: str, heads: list[str], rows: dict[str, list[str]]) -> None:
    print(f"\n{title}\n\n| job | {' | '.join(heads)} |\n|---|{'--:|' * len(heads)}")
    for job, cells in rows.items():
        print(f"| {job} | {' | '.join(cells)} |")


def report(runs: dict[str, dict[str, list[Run]]], allocators: list[str]) -> None:
    results, memory, speed = {}, {}, {}
    for job, by_allocator in runs.items():
        spans = [sorted({it.result for it in each}) for each in by_allocator.values()]
        results[job] = [" to ".join(f"{end:.7g}" for end in {it[0]: 0, it[-1]: 0}) for it in spans]

        worst = [
            max(each, key=lambda it: it.physical / it.requested) for each in by_allocator.values()
        ]
        ours = worst[-1]
        figures = ours.requested, ours.physical - ours.requested, ours.requested / 100 + 96 * MIB
        memory[job] = [f"{it.requested / it.physical:.1%}" for it in worst]
        memory[job] += [f"{figure / MIB:,.0f}" for figure in figures]

        halves = {name: [it.second_half for it in each] for name, each in by_allocator.items()}
        medians = {name: statistics.median(each) for name, each in halves.items()}
        speed[job] = [f"{median * 1000:,.0f}" for median in medians.values()]
        speed[job].append(f"{medians['cuvmm'] / medians['expandable'] - 1:+.1%}")
        speed[job].append(f"{min(halves['cuvmm']) / min(halves['expandable']) - 1:+.1%}")

    print_table("The last step's result, over all rounds", allocators, results)
    heads = [*allocators, "requested, MiB", "cuvmm's waste", "aim"]
    print_table("Requested over physical peak, in the worst round", heads, memory)
    heads = [*allocators, "cuvmm against expandable", "their best rounds"]
    print_table("The second half, median ms", heads, speed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="all seven by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--two", action="store_true", help="only expandable segments and cuvmm")
    arguments = parser.parse_args()

    # Cores differ by more than the allocators do.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-4:])
    allocators = ["expandable", "cuvmm"] if arguments.two else list(SETTINGS)
    workers = {
        it: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for it in allocators
    }
    started = [worker.submit(start, name) for name, worker in workers.items()]
    known = [each.result() for each in started][-1]
    if unknown := set(arguments.jobs) - set(known):
        parser.error(f"there is no job {min(unknown)!r}: choose from {', '.join(known)}")
    runs: dict[str, dict[str, list[Run]]] = defaultdict(lambda: {it: [] for it in allocators})
    for job in arguments.jobs or known:
        for turn in range(arguments.rounds):
            for name in reversed(allocators) if turn % 2 else allocators:
                runs[job][name].append(done := workers[name].submit(run, job).result())
                print(json.dumps({"job": job, "allocator": name, **asdict(done)}), flush=True)
    report(runs, allocators)


if __name__ == "__main__":
    main()
