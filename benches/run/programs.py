"""Runs four programs on the driver's pool and under `cuvmm run`, and prints memory and time.

`cuvmm` must be on the PATH. Build the programs first, in this folder:

    (cd candle && cargo build --release) && cp candle/target/release/candle-jobs .
    nvcc -O2 -std=c++17 -arch=native streams.cu -o streams
"""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

MIB = 1 << 20
HERE = Path(__file__).parent
# What comes before the command, and after it.
WAYS = {
    "pool": ([], []),
    "tuned pool": ([], ["tuned"]),
    "cuvmm": (["cuvmm", "run", "--report", "--"], []),
}


class Run(NamedTuple):
    result: str
    seconds: float
    used: float
    reserved: float


def commands(built: Path) -> dict[str, list[str]]:
    return {
        "train": [str(built / "candle-jobs"), "train", "18"],
        "decode": [str(built / "candle-jobs"), "decode", "210"],
        "streams": [str(built / "streams"), "600"],
        "jax": [sys.executable, str(HERE / "jax_job.py"), "90"],
    }


def run(command: list[str], way: str) -> Run:
    before, after = WAYS[way]
    ran = subprocess.run([*before, *command, *after], capture_output=True, text=True, check=False)
    # If cuvmm served nothing, the driver's figures would pass for its own.
    if ran.returncode != 0 or ("peak requested" in ran.stderr) != (way == "cuvmm"):
        raise SystemExit(f"{ran.args} ended with {ran.returncode}:\n{ran.stderr}")
    result, seconds, used, reserved = ran.stdout.split()
    return Run(result, float(seconds), int(used) / MIB, int(reserved) / MIB)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", nargs="+", default=list(commands(HERE)), choices=commands(HERE))
    parser.add_argument("--rounds", type=int, default=3, help="the median time counts")
    parser.add_argument("--built", type=Path, default=HERE, help="where the two programs are")
    arguments = parser.parse_args()

    print("| job | on | result | ms | live MiB | held MiB | 1% + 96 MiB over live |")
    print("|---|---|---|--:|--:|--:|--:|")
    for job in arguments.jobs:
        command = commands(arguments.built.resolve())[job]
        rounds = [{way: run(command, way) for way in WAYS} for _ in range(arguments.rounds)]
        for way in WAYS:
            results, seconds, used, reserved = zip(*(each[way] for each in rounds), strict=True)
            figures = statistics.median(seconds) * 1000, max(used), max(reserved)
            cells = [f"{it:,.0f}" for it in (*figures, max(used) * 1.01 + 96)]
            print("|", " | ".join([job, way, ", ".join(set(results)), *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
