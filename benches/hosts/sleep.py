"""A PyTorch model and its graph sleep and wake, beside plain pinned copies of as many bytes."""

import argparse
import time
from collections.abc import Callable

import torch

import cuvmm

MIB = 1 << 20
WIDTH = 8192


def timed(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1000


def free_bytes() -> int:
    return int(torch.cuda.mem_get_info()[0])


def layer() -> torch.nn.Module:
    linear = torch.nn.Linear(WIDTH, WIDTH, device="cuda", dtype=torch.bfloat16)
    return torch.nn.Sequential(linear, torch.nn.LayerNorm(WIDTH, elementwise_affine=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=20, help="of weights")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if min(arguments.gib, arguments.rounds) < 1:
        parser.error("--gib and --rounds must be at least 1")
    cuvmm.torch.install()
    torch.set_grad_enabled(False)

    pool, graph = cuvmm.Pool("model"), torch.cuda.CUDAGraph()
    with cuvmm.torch.use_pool(pool):
        model = torch.nn.Sequential(*(layer() for _ in range(arguments.gib * 8)))
    x = torch.randn(256, WIDTH, device="cuda", dtype=torch.bfloat16)
    model(x)
    with torch.cuda.graph(graph, pool=cuvmm.torch.graph_pool_handle(pool)):
        y = model(x)
    graph.replay()
    expected, size = y.cpu(), sum(it.nbytes for it in model.parameters())
    if not expected.isfinite().all() or expected.float().std() < 0.5:
        raise SystemExit("the output would not show a change in the weights")

    # PyTorch rounds each pinned tensor up to a power of two.
    pieces = [1 << bit for bit in range(size.bit_length()) if size >> bit & 1]
    hosts = [torch.empty(piece, dtype=torch.uint8, pin_memory=True) for piece in pieces]
    plain = [torch.empty(piece, dtype=torch.uint8, device="cuda") for piece in pieces]
    torch.cuda.empty_cache()

    def copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source, non_blocking=True)

    print(f"{size / MIB:,.0f} MiB of weights\n")
    print("| held, MiB | freed | sleep, ms | copy | ratio | wake, ms | copy | ratio | output |")
    print(f"|{'--:|' * 8}---|")
    for _ in range(arguments.rounds):
        held, before = pool.stats()["reserved_bytes.current"], free_bytes()
        down, sleep = timed(lambda: copy(hosts, plain)), timed(pool.sleep)
        freed = free_bytes() - before
        # New chunks must not be the old ones, with their contents still there.
        torch.full((held,), 255, dtype=torch.uint8, device="cuda")
        torch.cuda.empty_cache()
        up, wake = timed(lambda: copy(plain, hosts)), timed(pool.wake)
        y.zero_()
        graph.replay()
        cells = [f"{it:,.0f}" for it in (held / MIB, freed / MIB)]
        for ours, theirs in (sleep, down), (wake, up):
            cells += [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.2f}"]
        print(f"| {' | '.join(cells)} | {'same' if torch.equal(y.cpu(), expected) else 'WRONG'} |")


if __name__ == "__main__":
    main()
