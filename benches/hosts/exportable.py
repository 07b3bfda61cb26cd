"""What the setting `exportable` costs: growth, moves and a trim, with it off and on in turn."""

import argparse
import itertools
import statistics
import time

import cuvmm

MIB = 1 << 20
BLOCK = 256 * MIB


def milliseconds(count: int) -> list[float]:
    """To grow by `count` blocks, to gather every other one into a new block, and to trim."""
    times = [time.perf_counter()]
    blocks = [cuvmm.allocate(BLOCK) for _ in range(count)]
    times.append(time.perf_counter())
    for block in blocks[::2]:
        cuvmm.free(block)
    blocks = [*blocks[1::2], cuvmm.allocate(count // 2 * BLOCK)]
    times.append(time.perf_counter())
    for block in blocks:
        cuvmm.free(block)
    cuvmm.trim()
    times.append(time.perf_counter())
    return [(end - start) * 1000 for start, end in itertools.pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if min(arguments.gib, arguments.rounds) < 1:
        parser.error("--gib and --rounds must be at least 1")
    runs: dict[str, list[list[float]]] = {"false": [], "true": []}
    for _ in range(arguments.rounds):
        for value, all_times in runs.items():
            cuvmm.configure(f"exportable:{value},slack:0")
            all_times.append(milliseconds(arguments.gib * 1024 * MIB // BLOCK))
    print("| `exportable` | growth, ms | moves | trim |\n|---|--:|--:|--:|")
    for value, all_times in runs.items():
        medians = (f"{statistics.median(it):,.1f}" for it in zip(*all_times, strict=True))
        print(f"| {value} | {' | '.join(medians)} |")


if __name__ == "__main__":
    main()
