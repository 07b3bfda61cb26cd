"""`jax_job.py STEPS [tuned]` trains a perceptron on batches of three sizes, and prints one line for
programs.py. The first third of the steps is not timed."""

import os
import sys
import time
from typing import Any

# Without cuvmm too, so that the peer is the driver's pool.
os.environ.update(XLA_PYTHON_CLIENT_ALLOCATOR="cuda_async", XLA_PYTHON_CLIENT_PREALLOCATE="false")
# Timed choices of kernels would change the result from run to run.
os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"

import jax
import numpy
from cuda.bindings import driver

WIDTH = 2048


def loss(weights: list[Any], batch: Any) -> Any:
    x = batch
    for weight in weights:
        x = jax.numpy.tanh(x @ weight)
    return ((x - batch) ** 2).mean()


def update(weights: list[Any], batch: Any) -> list[Any]:
    slopes = jax.grad(loss)(weights, batch)
    return [weight - 0.1 * slope for weight, slope in zip(weights, slopes, strict=True)]


def main() -> None:
    steps, random, step = int(sys.argv[1]), numpy.random.default_rng(1), jax.jit(update)

    def normal(rows: int) -> Any:
        return jax.device_put(random.standard_normal((rows, WIDTH), numpy.float32) / 45)

    weights = [normal(WIDTH) for _ in range(8)]
    batches = [normal(rows) for rows in (1000, 6000, 3000)]
    _, pool = driver.cuDeviceGetDefaultMemPool(0)
    names = driver.CUmemPool_attribute
    threshold = driver.cuuint64_t(2**64 - 1 if sys.argv[2:] == ["tuned"] else 0)
    driver.cuMemPoolSetAttribute(pool, names.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, threshold)
    for at in range(steps):
        if at == steps // 3:
            start = time.perf_counter()
        weights = jax.block_until_ready(step(weights, batches[at % 3]))
    seconds = time.perf_counter() - start
    highs = names.CU_MEMPOOL_ATTR_USED_MEM_HIGH, names.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
    peaks = (int(driver.cuMemPoolGetAttribute(pool, name)[1]) for name in highs)
    print(numpy.asarray(weights[0]).view(numpy.uint32).sum(), seconds, *peaks)


if __name__ == "__main__":
    main()
