"""Runs the seven jobs under four allocators, and prints their results, memory and speed.

Each allocator has a process of its own, and they take turns at each job. A machine's speed drifts
by more than the allocators differ, so with --pair two of them take turns at each step.
"""

import argparse
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict

import worker
from worker import Run

MIB = 1 << 20


def run_in_step(job: str, processes: list[ProcessPoolExecutor]) -> list[Run]:
    for process in processes:
        process.submit(worker.begin, job).result()
    while all([process.submit(worker.step).result() for process in processes]):  # noqa: C419
        pass
    return [process.submit(worker.finish).result() for process in processes]


def limit_to_peak(job: str, process: ProcessPoolExecutor, spare: float) -> None:
    """Runs the job once with no limit, to learn its peak."""
    process.submit(worker.set_limit, None).result()
    [run] = run_in_step(job, [process])
    process.submit(worker.set_limit, run.requested * (1 + spare / 100)).result()


def print_table(title: str, heads: list[str], rows: dict[str, list[str]]) -> None:
    print(f"\n{title}\n\n| job | {' | '.join(heads)} |\n|---|{'--:|' * len(heads)}")
    for job, cells in rows.items():
        print(f"| {job} | {' | '.join(cells)} |")


def report(runs: dict[str, dict[str, list[Run]]], allocators: list[str]) -> None:
    results, memory, held, speed = {}, {}, {}, {}
    for job, by_allocator in runs.items():
        spans = [sorted({it.result for it in each}) for each in by_allocator.values()]
        results[job] = [" to ".join(f"{end:.9g}" for end in {it[0]: 0, it[-1]: 0}) for it in spans]

        worst = [
            max(each, key=lambda it: it.physical / it.requested) for each in by_allocator.values()
        ]
        ours = worst[-1]
        figures = ours.requested, ours.physical - ours.requested, ours.requested * 0.0075 + 64 * MIB
        memory[job] = [f"{it.requested / it.physical:.1%}" for it in worst]
        memory[job] += [f"{figure / MIB:,.0f}" for figure in figures]
        held[job] = [
            f"{max(it.physical for it in each) / MIB:,.0f}" for each in by_allocator.values()
        ]

        halves = {name: [it.second_half for it in each] for name, each in by_allocator.items()}
        medians = {name: statistics.median(each) for name, each in halves.items()}
        speed[job] = [f"{median * 1000:,.0f}" for median in medians.values()]
        pairs = zip(halves["cuvmm"], halves["expandable"], strict=True)
        gaps = [ours / theirs - 1 for ours, theirs in pairs]
        speed[job] += [f"{statistics.median(gaps):+.1%}", f"{min(gaps):+.1%} to {max(gaps):+.1%}"]

    print_table("The last step's result, over all rounds", allocators, results)
    heads = [*allocators, "requested, MiB", "cuvmm's waste", "aim"]
    print_table("Requested over physical peak, in the worst round", heads, memory)
    print_table("The most that was held, MiB", allocators, held)
    heads = [*allocators, "cuvmm against expandable, median", "range"]
    print_table("The second half, median ms", heads, speed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="all seven by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--pair", action="store_true", help="expandable segments and cuvmm, in step"
    )
    parser.add_argument("--graphs", action="store_true", help="the two compiled jobs, with --pair")
    parser.add_argument("--exact", action="store_true", help="with deterministic kernels")
    parser.add_argument(
        "--spare", type=float, metavar="PERCENT", help="limit cuvmm to this much over a job's peak"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.graphs and not arguments.pair:
        parser.error("--graphs needs --pair, since cudaMallocAsync has no checkpoints")

    # Cores differ too.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-4:])
    allocators = ["expandable", "cuvmm"] if arguments.pair else list(worker.SETTINGS)
    spawn = multiprocessing.get_context("spawn")
    processes = {name: ProcessPoolExecutor(1, spawn) for name in allocators}
    options = arguments.exact, arguments.graphs
    started = [it.submit(worker.start, name, *options) for name, it in processes.items()]
    known = [each.result() for each in started][-1]
    if unknown := set(arguments.jobs) - set(known):
        parser.error(f"there is no job {min(unknown)!r}: choose from {', '.join(known)}")

    runs: dict[str, dict[str, list[Run]]] = {}
    for job in arguments.jobs or known:
        runs[job] = {name: [] for name in allocators}
        if arguments.spare is not None:
            limit_to_peak(job, processes["cuvmm"], arguments.spare)
        for turn in range(arguments.rounds):
            order = allocators[::-1] if turn % 2 else allocators
            for group in [order] if arguments.pair else [[name] for name in order]:
                done = run_in_step(job, [processes[name] for name in group])
                for name, run in zip(group, done, strict=True):
                    runs[job][name].append(run)
                    print(json.dumps({"job": job, "allocator": name, **asdict(run)}), flush=True)
    report(runs, allocators)


if __name__ == "__main__":
    main()
