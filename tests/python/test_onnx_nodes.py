"""The node cases of the onnx package, compiled: most are right, and none is wrong."""

import collections
import warnings

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import anfora
from anfora import onnx_backend

T = onnx.TensorProto
NUMERIC = {T.FLOAT, T.DOUBLE, T.FLOAT16, T.BFLOAT16, T.BOOL, T.INT8, T.INT16, T.INT32, T.INT64}
NUMERIC |= {T.UINT8, T.UINT16, T.UINT32, T.UINT64}

# These expect the very numbers that NumPy's generator draws.
RANDOM = ("test_bernoulli", "test_training_dropout")

# This one divides a window that hangs over the end by the whole kernel. ONNX Runtime does not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"

RIGHT_AT_LEAST = 0.78


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, T) else np.asarray(value)


def grade(ours, expected, case):
    """`imprecise` misses the case's tolerance, but by at most two roundings of 1 or of its largest value."""
    if (ours.dtype, ours.shape) != (expected.dtype, expected.shape):
        return "wrong"
    if expected.dtype.kind in "ib":
        return "right" if (ours == expected).all() else "wrong"
    ours, wide = ours.astype(np.float64), expected.astype(np.float64)
    rounding = float(ml_dtypes.finfo(expected.dtype).eps) * abs(wide[np.isfinite(wide)]).max(initial=1)
    if np.allclose(ours, wide, case.rtol, case.atol, equal_nan=True):
        return "right"
    return "imprecise" if np.allclose(ours, wide, 0, 2 * rounding, equal_nan=True) else "wrong"


def outcome(case):
    if case.name.startswith(RANDOM):
        return "random"
    grades = set()
    for inputs, outputs in case.data_sets:
        inputs = [as_array(x) for x in inputs]
        try:
            ours = onnx_backend.prepare(case.model).run(inputs)
        except anfora.Error:
            return "refused"
        if case.name == DISPUTED:
            outputs = onnxruntime.InferenceSession(case.model.SerializeToString()).run(None, {"x": inputs[0]})
            grades.add("disputed")
        grades |= {grade(x, as_array(y), case) for x, y in zip(ours, outputs, strict=True)}
    return min(grades, key=["wrong", "imprecise", "disputed", "right"].index)


def test_node_cases_are_never_wrong():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    outcomes = collections.defaultdict(list)
    for case in cases:
        ports = [*case.model.graph.input, *case.model.graph.output]
        if all(port.type.tensor_type.elem_type in NUMERIC for port in ports):
            outcomes[outcome(case)].append(case.name)
    counts = {kind: len(names) for kind, names in outcomes.items()}
    print(counts)
    assert not outcomes["wrong"]
    assert counts["right"] >= RIGHT_AT_LEAST * sum(counts.values())


def test_an_input_that_decides_a_size_may_change():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        main (float[6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }
    """)
    prepared, x = onnx_backend.prepare(model), np.arange(6, dtype=np.float32)
    for shape in ([2, 3], [3, -1], [3, -1]):
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])[0], x.reshape(shape), strict=True)
    assert onnx_backend.supports_device("CPU")
