"""PyTorch and CuPy take turns at a working set of 60% of the card, with no `empty_cache`."""

import argparse
import time
from collections.abc import Callable

import cupy
import torch

import cuvmm

GIB = 1 << 30


def pytorch_turn(sizes: list[int]) -> int:
    tensors = [torch.ones(size // 8, dtype=torch.int64, device="cuda") for size in sizes]
    return sum(int(tensor.sum()) for tensor in tensors)


def cupy_turn(sizes: list[int]) -> int:
    with cupy.cuda.Stream(non_blocking=True):
        arrays = [cupy.ones(size // 8, "int64") for size in sizes]
        return sum(int(array.sum()) for array in arrays)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("allocators", choices=["cuvmm", "own"])
    if parser.parse_args().allocators == "cuvmm":
        cuvmm.torch.install()
        cuvmm.cupy.install()
    total = torch.cuda.mem_get_info()[1]
    hosts: list[tuple[str, Callable[[list[int]], int], int]] = [
        ("PyTorch", pytorch_turn, 37),
        ("CuPy", cupy_turn, 50),
    ]
    for name, turn, pieces in hosts * 4:
        sizes, began = [total * 6 // 10 // pieces // 8 * 8] * pieces, time.perf_counter()
        try:
            outcome = "right" if turn(sizes) == sum(sizes) // 8 else "WRONG"
        except (torch.OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):
            outcome = "out of memory"
        seconds, used = time.perf_counter() - began, total - torch.cuda.mem_get_info()[0]
        figures = (
            f"{sum(sizes) / GIB:.1f} GiB in {seconds:.2f} s, {used / GIB:.1f} GiB of the card used"
        )
        print(f"{name}: {outcome}; {figures}")


if __name__ == "__main__":
    main()
