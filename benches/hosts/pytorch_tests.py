"""Runs PyTorch's own tests under expandable segments and under cuvmm, and prints those that differ.

Each result is a file in RESULTS, and a later run goes on where an earlier one stopped. The status
is 1 if a test differs for no known reason, or has not run.
"""

import argparse
import contextlib
import faulthandler
import gc
import importlib
import inspect
import os
import re
import signal
import subprocess
import sys
import time
import unittest
from collections.abc import Iterator
from pathlib import Path

# With the number of processes for each allocator.
FILES = {"test_cuda": 3, "test_multiprocessing": 2, "test_cudagraph_trees": 3}
# With the value of CUVMM.
SIDES = {"expandable": "0", "cuvmm": "torch"}
NEEDS_THE_CARD = re.compile("serialTest|largeTensorTest|mem_get_info|total_memory")
SECONDS_FOR_A_TEST = 90

# The tests that assert PyTorch's own placement, by their methods' names.
PLACEMENT = {
    "test_cuda_graph_allocator_propagates_stream": "it counts a segment for each stream",
    "test_graph_memory_stats_and_use_result_after_destroy_graph": "it counts segments of set sizes",
    "test_record_stream": "it needs a freed block to be reused at once",
}


def tests_in(name: str, arguments: argparse.Namespace) -> Iterator[unittest.TestCase]:
    from torch.testing._internal import inductor_utils

    # Older test files use this name.
    vars(inductor_utils).setdefault("HAS_CUDA", inductor_utils.HAS_CUDA_AND_TRITON)
    sys.path.insert(0, str(next(arguments.tests.rglob(f"{name}.py")).parent))
    for _, kind in inspect.getmembers(importlib.import_module(name), inspect.isclass):
        if issubclass(kind, unittest.TestCase) and kind.__module__ == name:
            tests = map(kind, unittest.defaultTestLoader.getTestCaseNames(kind))
            yield from (test for test in tests if re.search(arguments.only, test.id()))


def needs_the_card(test: unittest.TestCase) -> bool:
    with contextlib.suppress(OSError, TypeError):
        return bool(NEEDS_THE_CARD.search(inspect.getsource(getattr(test, test._testMethodName))))
    return False


def run_until_failure(side: str, name: str, arguments: argparse.Namespace) -> bool:
    """Says whether there was one. The process that makes a test's file has the test."""
    tests = list(tests_in(name, arguments))
    (arguments.results / f"{name}.txt").write_text("\n".join(test.id() for test in tests))
    for test in tests:
        path = arguments.results / side / test.id()
        if time.time() > arguments.deadline or (needs_the_card(test) and not arguments.alone):
            continue
        with contextlib.suppress(FileExistsError), path.open("x", buffering=1) as file:
            file.write("hang or crash\n")
            if arguments.alone:
                # Earlier tests' tensors must not be freed while this one counts bytes.
                gc.collect()
            faulthandler.enable(file)
            faulthandler.dump_traceback_later(SECONDS_FOR_A_TEST, exit=True, file=file)
            result = unittest.TestSuite([test]).run(unittest.TestResult())
            faulthandler.cancel_dump_traceback_later()
            if not result.wasSuccessful():
                path.write_text("fail\n" + "".join(it[1] for it in result.errors + result.failures))
                return True
            path.write_text("skip\n" if result.skipped else "pass\n")
    return False


def work(side: str, name: str, arguments: argparse.Namespace) -> None:
    """A failure may spoil its process, so the next test gets a new fork."""
    import torch._inductor.config

    if (torch.cuda.get_allocator_backend() == "cuvmm") != (side == "cuvmm"):
        raise SystemExit(f"{side} runs on the wrong allocator: is cuvmm's wheel installed?")
    done: set[Path] | None = None
    while done != (done := set((arguments.results / side).glob(f"{name}.*"))):
        if (child := os.fork()) == 0:
            try:
                os._exit(run_until_failure(side, name, arguments))
            except Exception as error:
                sys.excepthook(type(error), error, error.__traceback__)
                os._exit(0)
        if os.waitpid(child, 0)[1] == 0:
            return


def run_together(jobs: list[tuple[str, str]], arguments: argparse.Namespace, *flags: str) -> None:
    shared = {name: text for name, text in os.environ.items() if "_ALLOC_CONF" not in name}
    # The tests learn from the older name to expect segments that grow, which cuvmm's do too.
    shared.update(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    shared.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    # Each new process would probe the CPU's vector units, for many seconds and under one lock.
    shared.update(TORCHINDUCTOR_VEC_ISA_OK="0")
    command = [sys.executable, __file__, *sys.argv[1:], f"--deadline={arguments.deadline}", *flags]
    with (arguments.results / "output.log").open("a") as log:
        workers = [
            subprocess.Popen(
                [*command, "--worker", side, name],
                env=shared | {"CUVMM": SIDES[side]},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            for side, name in jobs
            if time.time() < arguments.deadline
        ]
    for worker in workers:
        worker.wait()
        # A test that hung may have left children on the card.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)


def outcome(results: Path, side: str, test: str) -> str:
    path = results / side / test
    return path.read_text().partition("\n")[0] if path.exists() else "not run"


def listed(results: Path, name: str) -> list[str]:
    path = results / f"{name}.txt"
    return path.read_text().splitlines() if path.exists() else []


def differing(results: Path, name: str) -> list[str]:
    passing = [it for it in listed(results, name) if outcome(results, "expandable", it) == "pass"]
    return [test for test in passing if outcome(results, "cuvmm", test) != "pass"]


def excuse(results: Path, test: str) -> str | None:
    has_failed = outcome(results, "cuvmm", test) == "fail"
    return PLACEMENT.get(test.rpartition(".")[2]) if has_failed else None


def report(results: Path, names: list[str]) -> bool:
    """Says whether all is well."""
    is_well = True
    print(
        "| file | pass under expandable segments | under cuvmm too | not run |\n|---|--:|--:|--:|"
    )
    for name in names:
        baseline = [outcome(results, "expandable", test) for test in listed(results, name)]
        passed, missed = baseline.count("pass"), baseline.count("not run")
        print(f"| {name}.py | {passed} | {passed - len(differing(results, name))} | {missed} |")
        is_well &= passed > 0 and missed == 0
    for test in (test for name in names for test in differing(results, name)):
        why = excuse(results, test)
        print(f"{outcome(results, 'cuvmm', test)}: {test}: {why or 'NO KNOWN REASON'}")
        is_well &= why is not None
    return is_well


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tests", type=Path, help="a folder with PyTorch's test files in or under it"
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument(
        "--only", default="", type=re.compile, help="a pattern for the tests' names"
    )
    parser.add_argument("--seconds", type=float, default=3600, help="after which no test begins")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--alone", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--deadline", type=float, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        return work(arguments.worker[0], arguments.worker[1], arguments)
    for name in arguments.files:
        if not any(arguments.tests.rglob(f"{name}.py")):
            parser.error(f"there is no {name}.py under {arguments.tests}")

    results, arguments.deadline = arguments.results, time.time() + arguments.seconds
    for side in SIDES:
        (results / side).mkdir(parents=True, exist_ok=True)
    jobs = [(side, name) for side in SIDES for name in arguments.files]
    run_together([job for job in jobs for _ in range(FILES[job[1]])], arguments)
    for side, name in jobs:
        # What differs may have been disturbed by the others, so it too gets the card to itself.
        if side == "cuvmm" and time.time() < arguments.deadline:
            for test in differing(results, name):
                if excuse(results, test) is None:
                    (results / side / test).unlink(missing_ok=True)
        if any(outcome(results, side, test) == "not run" for test in listed(results, name)):
            run_together([(side, name)], arguments, "--alone")
    sys.exit(not report(results, arguments.files))


if __name__ == "__main__":
    main()
