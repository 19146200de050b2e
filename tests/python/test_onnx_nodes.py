"""The node cases of the onnx package, compiled: most are right, none is wrong, and they have gradients."""

import collections
import copy
import functools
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

# The first input of an operator that must be known before the model runs.
SETTINGS = {"Dropout": 1, "OneHot": 1, "Range": 0, "Resize": 1, "Upsample": 1}

RIGHT_AT_LEAST = 0.9


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, T) else np.asarray(value)


def grade(ours, expected, case):
    """`imprecise` misses the case's tolerance, but by at most two roundings of 1 or of its largest value."""
    if (ours.dtype, ours.shape) != (expected.dtype, expected.shape):
        return "wrong"
    if expected.dtype.kind in "iub":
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


@functools.cache
def numeric_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [
        case
        for case in cases
        if all(
            port.type.tensor_type.elem_type in NUMERIC
            for port in [*case.model.graph.input, *case.model.graph.output]
        )
    ]


def test_node_cases_are_never_wrong():
    outcomes = collections.defaultdict(list)
    for case in numeric_cases():
        outcomes[outcome(case)].append(case.name)
    counts = {kind: len(names) for kind, names in outcomes.items()}
    print(counts)
    assert not outcomes["wrong"]
    assert counts["right"] >= RIGHT_AT_LEAST * sum(counts.values())


def weighted_loss(case, path, random):
    """A case's node in float64, with weights for its float inputs and a mix of its outputs as the loss."""
    helper, (inputs, outputs) = onnx.helper, case.data_sets[0]
    (node,) = case.model.graph.node
    arrays = {port.name: as_array(value) for port, value in zip(case.model.graph.input, inputs, strict=True)}
    results = [
        (port.name, as_array(value)) for port, value in zip(case.model.graph.output, outputs, strict=True)
    ]
    settings = {
        name for at, name in enumerate(node.input) if at >= SETTINGS.get(node.op_type, len(node.input))
    }

    def constant(name, array):
        return helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.asarray(array)))

    nodes, weights = [], []
    for name, array in arrays.items():
        if array.dtype.kind != "f" or name in settings or not array.size:
            nodes.append(constant(name, array.astype(np.float64) if array.dtype.kind == "f" else array))
            continue
        # The cases like ties and bounds, where there is no derivative.
        nearby = array * random.uniform(0.97, 0.99, array.shape) + random.uniform(1e-3, 2e-3, array.shape)
        nodes += [
            constant(f"{name}.start", nearby),
            helper.make_node("Add", [f"{name}.start", f"{name}.weight"], [name]),
        ]
        weights.append(onnx.numpy_helper.from_array(np.zeros(array.shape), f"{name}.weight"))
    nodes += [copy.deepcopy(node), constant("zero", 0.0)]
    if node.op_type == "LayerNormalization":
        # Its statistics would be rounded to float32.
        nodes[-2].attribute.append(helper.make_attribute("stash_type", T.DOUBLE))
    floats = [(name, array) for name, array in results if array.dtype.kind == "f"]
    for name, array in floats:
        nodes += [
            constant(f"{name}.mix", random.normal(size=array.shape)),
            helper.make_node("Cast", [name], [f"{name}.wide"], to=T.DOUBLE),
            helper.make_node("Mul", [f"{name}.wide", f"{name}.mix"], [f"{name}.mixed"]),
            helper.make_node("ReduceSum", [f"{name}.mixed"], [f"{name}.sum"], keepdims=0),
        ]
    nodes.append(helper.make_node("Sum", ["zero", *(f"{name}.sum" for name, _ in floats)], ["the loss"]))
    graph = helper.make_graph(nodes, "loss", [], [helper.make_empty_tensor_value_info("the loss")], weights)
    onnx.save(helper.make_model(graph, opset_imports=case.model.opset_import), path)
    return anfora.load(path) if weights and floats else None


def test_gradients_agree_with_differences(tmp_path):
    random, checked, wrong = np.random.default_rng(0), collections.Counter(), []
    for case in numeric_cases():
        node, *others = case.model.graph.node
        ports = [*case.model.graph.input, *case.model.graph.output]
        kind = (node.op_type, *sorted(f"{each.name}{each.s}" for each in node.attribute), len(node.input))
        # A cast rounds to float32, which small differences cannot see through.
        # A quantiser's scale is held fixed. Moving equal values apart changes how many are unique.
        if (
            others
            or checked[kind]
            or node.op_type in ("Cast", "DynamicQuantizeLinear", "Unique")
            or any(each.HasField("g") for each in node.attribute)
        ):
            continue
        if any(port.type.tensor_type.elem_type in (T.FLOAT16, T.BFLOAT16) for port in ports):
            continue
        try:
            model = weighted_loss(case, tmp_path / "loss.onnx", random)
        except anfora.Error:
            assert outcome(case) == "refused", case.name
            continue
        if model is None or "anfora.random_state" in model.weights or not np.isfinite(model()[0]):
            continue
        checked[kind] += 1
        try:
            anfora.Trainer(model, "output", anfora.optim.SGD(lr=1)).step()
        except anfora.Error as error:
            # Then the differences must be zero too.
            assert "depends on no trainable parameter" in str(error), case.name
        directions = {name: random.normal(size=value.shape) for name, value in model.weights.items()}
        slope = -sum((model.weights[name] * direction).sum() for name, direction in directions.items())
        losses = []
        for distance in (1e-6, -1e-6):
            for name, direction in directions.items():
                model.weights[name] = distance * direction
            losses.append(model()[0])
        if not np.isclose(slope, (losses[0] - losses[1]) / 2e-6, rtol=1e-4, atol=1e-5):
            wrong.append((case.name, slope, (losses[0] - losses[1]) / 2e-6))
    operators = {kind[0] for kind in checked}
    print(len(checked), "forms of", len(operators), "operators")
    assert not wrong
    assert len(operators) >= 120


def test_an_input_that_decides_a_size_may_change():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 18]>
        main (float[6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }
    """)
    prepared, x = onnx_backend.prepare(model), np.arange(6, dtype=np.float32)
    for shape in ([2, 3], [3, -1], [3, -1]):
        np.testing.assert_array_equal(prepared.run([x, np.array(shape)])[0], x.reshape(shape), strict=True)
    assert onnx_backend.supports_device("CPU")
