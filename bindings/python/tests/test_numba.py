import logging
import os
import subprocess
import sys
import types

import pytest

import cuvmm
from driver import MIB, Stream, made_by, stat

cuda = pytest.importorskip("numba.cuda")
numpy = pytest.importorskip("numpy")


class Context:
    device = types.SimpleNamespace(id=0)


@pytest.mark.parametrize(
    ("variables", "module"),
    [
        ({"CUVMM": "1"}, "cuvmm._numba_manager"),
        ({"CUVMM": "cupy"}, "None"),
        ({"CUVMM": "numba", "NUMBA_CUDA_MEMORY_MANAGER": "another"}, "None"),
        ({"CUVMM": "numba", "NUMBA_ENABLE_CUDASIM": "1"}, "None"),
    ],
)
def test_the_switch_installs_it_unless_the_user_has_chosen(variables, module):
    code = """if True:
        from numba.cuda.cudadrv import driver
        print(getattr(getattr(driver, "_memory_manager", None), "__module__", None))
    """
    out = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, **variables})
    assert out.decode().strip() == module


def test_frees_are_put_off_until_memory_runs_out_and_then_wait_for_every_stream():
    from cuvmm._numba_manager import MemoryManager

    # Numba sets these two when it starts on a device, which it can't on the stand-in.
    cuda.cudadrv.driver._logger = logging.getLogger()
    manager, stream = MemoryManager(context=Context()), Stream()
    manager.deallocations.memory_capacity = 1 << 40
    cuvmm.set_limit(64 * MIB)
    memory = manager.memalloc(40 * MIB)
    stream.fill(int(memory.device_pointer), 40 * MIB, 7), stream.fetch(int(memory.device_pointer))
    del memory
    assert stat("requested_bytes") == 40 * MIB
    kept = manager.memalloc(50 * MIB)
    assert (stream.fetched(), stat("requested_bytes")) == ({7}, kept.size)
    with pytest.raises(cuda.cudadrv.driver.CudaAPIError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        manager.memalloc(50 * MIB)
    with pytest.raises(cuvmm.UnavailableError, match="IPC"):
        manager.get_ipc_handle(kept)
    manager.reset()
    assert stat("requested_bytes") == 0


@pytest.mark.gpu
def test_kernels_run_on_its_arrays_before_and_after_a_close():
    cuvmm.numba.install()
    for _ in range(2):

        @cuda.jit
        def double(array):
            array[cuda.grid(1)] *= 2

        stream = cuda.stream()
        array = cuda.to_device(numpy.ones(MIB, numpy.float32), stream)
        double[1024, 1024, stream](array)
        assert (array.copy_to_host().sum(), stat("requested_bytes")) == (2 * MIB, 4 * MIB)
        del array, stream
        cuda.close()
        assert stat("reserved_bytes") == 0
        # Numba doesn't start the context again by itself.
        made_by("cuDevicePrimaryCtxRetain", 0)
