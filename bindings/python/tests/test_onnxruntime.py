"""The functions for ONNX Runtime: called as it would, and then by the real one."""

import ctypes
import gc
import importlib.metadata
import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import cuvmm
from driver import MIB, Stream, context, stat

WIDTH = 1024

needs_the_host = pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="onnxruntime-gpu")),
    reason="onnxruntime-gpu is not installed",
)


def hooks(device=0):
    options = cuvmm.onnxruntime.provider_options(device)
    assert options["device_id"] == str(device)
    return (
        ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(int(options["gpu_external_alloc"])),
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(options["gpu_external_free"])),
        ctypes.CFUNCTYPE(None)(int(options["gpu_external_empty_cache"])),
    )


def test_a_free_is_ordered_on_the_null_stream():
    (alloc, free, empty_cache), null, other = hooks(), Stream(handle=0), Stream()
    pointer = alloc(8 * MIB)
    null.stall()
    null.fill(pointer, 8 * MIB, 1)
    null.fetch(pointer)
    free(pointer)
    assert alloc(8 * MIB) == pointer
    free(pointer)

    taken = other.filled(8 * MIB, 2)
    other.finish()
    null.resume()
    empty_cache()
    assert (null.fetched(), other.values(taken)) == ({1}, {2})
    assert stat("reserved_bytes") == 8 * MIB


def test_a_failure_is_null_and_goes_to_standard_error(capfd):
    alloc, free, _ = hooks()
    assert (alloc(0), alloc(1 << 60)) == (None, None)
    free(None)
    free(512)
    lines = [it for it in capfd.readouterr().err.splitlines() if it.startswith("cuvmm")]
    assert [line[:20] for line in lines] == ["cuvmm: out of memory", "cuvmm: 0x200 is not "]


@pytest.mark.stand_in
def test_the_options_name_the_device_whatever_is_current():
    unbound = ctypes.CDLL(cuvmm.library_path()).cuvmm_ort_alloc
    unbound.restype = ctypes.c_void_p
    functions = [hooks(0)[0], hooks(1)[0], unbound]
    assert [cuvmm.describe(alloc(1)).device for alloc in functions] == [0, 1, 0]
    with context(1):
        assert [cuvmm.describe(alloc(1)).device for alloc in functions] == [0, 1, 1]


@pytest.mark.stand_in
def test_a_value_is_on_its_own_device_whichever_provider_came_last():
    class Value:
        """As ONNX Runtime's, it allocates with the last provider's function."""

        @classmethod
        def ortvalue_from_numpy(cls, array, /, device_type="cpu", device_id=0):
            return alloc(8)

        @classmethod
        def ortvalue_from_shape_and_type(cls, shape, kind, device_type="cpu", device_id=0):
            return alloc(8)

        def to_cuda(self, ort_device):
            return alloc(8)

    sys.modules["onnxruntime"] = SimpleNamespace(OrtValue=Value, SparseTensor=Value)
    alloc = [hooks(device)[0] for device in (0, 1)][-1]
    pointers = [
        Value.ortvalue_from_numpy(None, "cuda"),
        Value.ortvalue_from_shape_and_type([], 1, device_type="cuda", device_id=0),
        Value().to_cuda(SimpleNamespace(device_id=lambda: 0)),
        Value.ortvalue_from_numpy(None, "cuda", 1),
        alloc(8),
    ]
    assert [cuvmm.describe(pointer).device for pointer in pointers] == [0, 0, 0, 1, 1]


@pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="it is not installed")
def test_the_real_hosts_values_work_as_before():
    import onnxruntime

    hooks()
    value = onnxruntime.OrtValue.ortvalue_from_numpy(small_integers(0, 2))
    assert (value.numpy() == small_integers(0, 2)).all()
    assert onnxruntime.OrtValue.ortvalue_from_shape_and_type([3], 1, "cpu").shape() == [3]


def session_of(weights):
    import onnx
    import onnxruntime

    text = f"""<ir_version: 10, opset_import: ["": 21]>
    layers (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{
        a = MatMul(x, w)
        b = Relu(a)
        y = MatMul(b, w)
    }}"""
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnxruntime.preload_dlls()
    provider = "CUDAExecutionProvider", cuvmm.onnxruntime.provider_options(0)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider])
    session.disable_fallback()
    return session


def small_integers(seed, rows):
    import numpy

    return numpy.random.default_rng(seed).integers(-1, 2, (rows, WIDTH)).astype("float32")


@pytest.mark.gpu
@needs_the_host
def test_two_inference_sessions_share_the_allocator():
    weights = [small_integers(seed, WIDTH) for seed in range(2)]
    sessions = [session_of(each) for each in weights]
    assert stat("requested_bytes") >= 2 * weights[0].nbytes

    def run(turn, rows):
        x, w = small_integers(turn, rows), weights[turn % 2]
        assert (sessions[turn % 2].run(None, {"x": x})[0] == (x @ w).clip(0) @ w).all()

    run(0, 8192)
    held = stat("reserved_bytes")
    assert held >= 3 * 8192 * WIDTH * 4
    run(1, 8192)
    assert stat("reserved_bytes") <= held + 8 * MIB
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(run, range(40), range(100, 4100, 100)))

    sessions.clear()
    gc.collect()
    assert stat("allocation") == 0


@pytest.mark.gpu
@needs_the_host
def test_an_inference_session_that_runs_out_fails_cleanly():
    session = session_of(small_integers(0, WIDTH))
    cuvmm.set_limit(32 * MIB)
    with pytest.raises(Exception, match="nullptr"):
        session.run(None, {"x": small_integers(1, 16384)})
    assert session.run(None, {"x": small_integers(1, 4)})[0].shape == (4, WIDTH)
