"""Runs the seven jobs with less memory than they need, and prints their results and step times.

A job that needs 105% has a limit of its live peak over 1.05. On managed memory, a block that is
never used takes the rest of the card.
"""

import argparse
import multiprocessing
import statistics
import sys
from typing import Any

import overflow_worker as worker
from overflow_worker import MIB, Steps

SECONDS_FOR_MANAGED = 6


def slowdown(short: Steps, roomy: Steps) -> str:
    """Over the second half of the steps that ran."""
    half = slice(len(short.seconds) // 2, len(short.seconds))
    ratio = f"{sum(short.seconds[half]) / sum(roomy.seconds[half]):.2f}"
    is_whole = len(short.seconds) == len(roomy.seconds)
    return ratio if is_whole else f"{ratio} ({len(short.seconds)} steps)"


def started(allocator: str, is_exact: bool) -> Any:
    process = multiprocessing.get_context("spawn").Pool(1)
    process.apply(worker.start, (allocator, is_exact))
    return process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="all seven by default")
    parser.add_argument("--needs", nargs="+", type=int, default=[105, 125], metavar="PERCENT")
    ways = ["overflow", "rebalance", "managed", "spike"]
    parser.add_argument("--ways", nargs="+", default=ways, choices=ways)
    parser.add_argument("--exact", action="store_true", help="with deterministic kernels")
    arguments = parser.parse_args()
    ours = started("cuvmm", arguments.exact)
    managed = started("default", arguments.exact) if "managed" in arguments.ways else None

    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    print("| job | needs | way | time over that with room | host MiB | s to pin | result |")
    print("|---|--:|---|--:|--:|--:|--:|")
    for job in arguments.jobs or ours.apply(worker.names):
        roomy = ours.apply(worker.on_cuvmm, (job,))
        print(f"| {job} | {roomy.peak / MIB:,.0f} MiB | room | 1 | | | {roomy.result:.9g} |")
        for need in arguments.needs:
            limit = roomy.peak * 100 // need
            for way in (it for it in ways[:2] if it in arguments.ways):
                short = ours.apply(worker.on_cuvmm, (job, roomy.peak, limit, way == "rebalance"))
                cells = [slowdown(short, roomy), f"{short.on_host / MIB:,.0f}"]
                cells += [f"{short.pinning:.2f}", f"{short.result:.9g}"]
                print(f"| {job} | {need}% | {way} | {' | '.join(cells)} |")
            if managed:
                run = managed.apply_async(worker.on_managed, (job, limit, SECONDS_FOR_MANAGED))
                try:
                    cell = slowdown(run.get(4 * SECONDS_FOR_MANAGED), roomy)
                except multiprocessing.TimeoutError:
                    cell = f"stopped after {4 * SECONDS_FOR_MANAGED} s"
                    managed.terminate()
                    managed = started("default", arguments.exact)
                print(f"| {job} | {need}% | managed | {cell} | | | |")

    if "spike" in arguments.ways:
        before, during, after = ours.apply(worker.spike)
        usual = statistics.median(before)
        print(f"\nA step of gpt2_train: {usual * 1000:.1f} ms, and {during * 1000:.1f} in a spike.")
        print("After it:", ", ".join(f"{it / usual - 1:+.1%}" for it in after))


if __name__ == "__main__":
    main()
