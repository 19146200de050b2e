"""Random nodes against ONNX Runtime: operators, their opsets and attributes, and values at the edges."""

import os
import zlib

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import anfora

# How many times as many nodes to try, for a longer search than the tests' own.
EFFORT = int(os.environ.get("ANFORA_EFFORT", "1"))
OPSETS = range(7, 24)
FAR = [np.iinfo(np.int32).max, np.iinfo(np.int64).max, np.iinfo(np.int64).min]
EDGES = np.array([0, 1e-30, 1e-6, 0.3, 0.5, 1, 1.5, 2.5, 7, 20, 88, 89, 1e4, 1e20, 3e38, np.inf], np.float32)
EDGES = np.concatenate([EDGES, -EDGES, [np.float32("nan")]])
MAKERS = {}


class Draw:
    """The random choices for one node. A maker gives its inputs, and leaves its attributes here."""

    def __init__(self, operator, opset, seed):
        self.operator, self.opset, self.attributes, self.outputs = operator, opset, {}, 1
        self.known = onnx.defs.get_schema(operator, opset).attributes
        self.rng = np.random.default_rng([zlib.crc32(operator.encode()), opset, seed])

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def ints(self, low, high, count):
        return [self.int(low, high) for _ in range(count)]

    def shape(self, least=1):
        return self.ints(1, 4, self.int(least, 4))

    def floats(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def numbers(self, *shape):
        """Small whole numbers, so that there are ties, in a type of any kind."""
        return self.rng.integers(-3, 4, shape).astype(self.pick(np.float32, np.float32, np.int32, np.int64))

    def axis(self, rank):
        return self.int(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank, least=0):
        chosen = self.rng.permutation(rank)[: self.int(least, rank)]
        return [int(axis) - rank * self.int(0, self.opset >= 11) for axis in chosen]

    def set(self, **attributes):
        self.attributes |= {name: value for name, value in attributes.items() if name in self.known}

    def maybe(self, **attributes):
        self.set(**{name: value for name, value in attributes.items() if self.int(0, 3)})

    def setting(self, name, value, dtype=np.int64):
        """An attribute in the opsets that have it, and otherwise the inputs that take its place."""
        self.set(**{name: value})
        return [] if name in self.known else [Constant(value, dtype)]


class Constant:
    def __init__(self, value, dtype=np.int64):
        self.array = np.asarray(value, dtype)


def makes(names, count=2):
    return lambda maker: MAKERS.update(dict.fromkeys(names.split(), (maker, count)))


@makes(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cosh Erf Exp Floor IsInf IsNaN Log Neg Reciprocal Relu Round "
    "Sigmoid Sign Sinh Softplus Softsign Sqrt Tanh",
    1,
)
def function(d):
    d.maybe(detect_negative=d.int(0, 1), detect_positive=d.int(0, 1))
    return [EDGES]


@makes("Celu Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Selu Shrink ThresholdedRelu Sin Cos Tan")
def function_of_finite_numbers(d):
    d.maybe(alpha=d.pick(0.5, 1.5), beta=0.3, gamma=2.0, bias=1.5, lambd=1.0, approximate="tanh")
    return [EDGES[abs(EDGES) <= 1e4]]


@makes("Add Sub Mul Div Mod Max Min Equal Less LessOrEqual Greater GreaterOrEqual Sum Mean", 3)
def pairs(d):
    dtype = d.pick(np.float32, np.float32, np.int32, np.int64)
    if dtype == np.float32:
        d.set(fmod=1)
        return [EDGES[:, None], EDGES]
    d.maybe(fmod=d.int(0, 1))
    return [np.array([[0], [1], [-7], [7], [-30000]], dtype), np.array([1, -1, 2, -3, 30000], dtype)]


@makes("Pow", 8)
def power(d):
    if d.opset < 12 or d.int(0, 2) == 0:
        exponent = d.pick(0, 0.5, 1, 2, 3, -1, -0.5)
        # A constant half is a square root, as in PyTorch, and so is not `pow` at -0 and minus infinity.
        bases = EDGES[~np.signbit(EDGES) | np.isfinite(EDGES) & (EDGES != 0)] if exponent % 1 else EDGES
        return d.pick([EDGES[:, None], EDGES], [bases, Constant(exponent, np.float32)])
    base, exponent = zip(
        (2, 52), (10, 16), (3, 33), (-2, 61), (-1, 101), (1, -3), (-1, -3), (5, -1), (0, 0), strict=True
    )
    if d.int(0, 1):
        return [np.array(base), np.array(exponent, d.pick(np.int32, np.int64, np.float32))]
    return [
        np.array([4, 27, 10, 49, 2], d.pick(np.int32, np.int64)),
        np.array([0.5, 2, 1.5, 0.5, -0.5], np.float32),
    ]


@makes("Cast", 6)
def cast(d):
    types = [np.float32, np.float64, np.float16, np.int32, np.int64, np.bool_]
    d.set(to=helper.np_dtype_to_tensor_dtype(np.dtype(d.pick(*types))))
    return [np.array([0, 0.4, -0.6, 1.5, -2.5, 2049, 60000.7]).astype(d.pick(*types))]


@makes("Clip", 3)
def clip(d):
    low, high = d.pick((-1.0, 2.0), (0.0, 0.0), (2.0, 1.0))
    return [EDGES, *d.setting("min", low, np.float32), *d.setting("max", high, np.float32)]


@makes(
    "ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare", 5
)
def reduction(d):
    shape = d.shape()
    x = d.floats(*shape) * 50 if d.operator == "ReduceLogSumExp" else d.numbers(*shape)
    d.maybe(keepdims=d.int(0, 1), noop_with_empty_axes=d.int(0, 1))
    return [x, *(d.setting("axes", d.axes(x.ndim, "axes" in d.known)) if d.int(0, 3) else [])]


@makes("ArgMax ArgMin Hardmax Softmax LogSoftmax LpNormalization Flatten", 4)
def along_an_axis(d):
    x = d.numbers(*d.shape(2)).astype(np.float32) * d.pick(1, 100)
    d.maybe(axis=d.axis(x.ndim), keepdims=d.int(0, 1), select_last_index=d.int(0, 1), p=d.int(1, 2))
    return [x]


@makes("CumSum", 6)
def running_sum(d):
    x = d.numbers(*d.shape())
    d.maybe(exclusive=d.int(0, 1), reverse=d.int(0, 1))
    return [x, Constant(d.axis(x.ndim))]


@makes("TopK", 6)
def top(d):
    x = d.numbers(*d.shape())
    axis, d.outputs = d.axis(x.ndim), 2
    d.set(axis=axis, largest=d.int(0, 1))
    count = d.int(1, x.shape[axis])
    return [x, *d.setting("k", count if "k" in d.known else [count])]


@makes("Slice", 40)
def sliced(d):
    x = d.floats(*d.shape())
    axes = d.axes(x.ndim, 1)
    starts, ends = ([int(d.pick(*range(-6, 7), *FAR)) for _ in axes] for _ in range(2))
    steps = [Constant([d.pick(1, 2, -1, -1, -3) for _ in axes])] * (d.opset >= 10)
    return [x, *d.setting("starts", starts), *d.setting("ends", ends), *d.setting("axes", axes), *steps]


@makes("Squeeze", 6)
def squeeze(d):
    axes = d.pick(None, [0], [2, 0], [] if d.opset >= 13 else [2])
    return [d.floats(1, 3, 1, 2), *([] if axes is None else d.setting("axes", axes))]


@makes("Unsqueeze", 3)
def unsqueeze(d):
    axes = d.axes(4, 1)
    return [d.floats(*d.ints(2, 3, 4 - len(axes))), *d.setting("axes", axes)]


@makes("Split", 4)
def split(d):
    d.outputs, sizes = 3, d.ints(0, 3, 3)
    d.set(axis=1)
    if d.int(0, 1):
        return [d.floats(2, sum(sizes)), *d.setting("split", sizes)]
    d.set(num_outputs=3)
    return [d.floats(2, d.pick(6, 7, 8))]


@makes("Reshape Expand Tile", 4)
def reshape(d):
    sizes = d.pick([0, -1, 2], [-1], [2, 1, 6], [3, 2, 4, 1], [1, 1, 1], [1, 0, 2])
    return [d.floats(2, 1, 6), Constant(sizes)]


@makes("Transpose DepthToSpace SpaceToDepth Shape Trilu", 3)
def rearrangement(d):
    d.set(blocksize=2)
    d.maybe(perm=d.rng.permutation(4).tolist(), mode=d.pick("DCR", "CRD"), upper=d.int(0, 1))
    d.maybe(start=d.int(-6, 6), end=d.int(-6, 6))
    return [d.floats(2, 8, 4, 6), *[Constant(d.int(-7, 7))] * (d.operator == "Trilu")]


@makes("Pad", 10)
def pad(d):
    mode = d.pick("constant", "reflect", "edge", "wrap" if d.opset >= 19 else "edge")
    d.set(mode=mode)
    pads = d.ints(-1 if mode == "constant" else 0, 2, 4)
    return [d.floats(3, 4), *d.setting("pads", pads), *d.setting("value", 1.5, np.float32)]


@makes("Gather GatherElements ScatterElements", 4)
def indexed(d):
    axis = d.axis(2)
    d.set(axis=axis, reduction=d.pick("none", "add", "mul", "max" if d.opset >= 18 else "add"))
    indices = np.moveaxis(np.array([d.rng.permutation(4)[:2] for _ in range(3)]), 1, axis)
    indices -= 4 * d.rng.integers(0, 1 + (d.opset >= 11), indices.shape)
    return [d.floats(4, 4), indices, *[d.floats(*indices.shape)] * (d.operator == "ScatterElements")]


@makes("OneHot", 4)
def one_hot(d):
    d.maybe(axis=d.int(-1, 1))
    return [np.array([0, 2, 5, *[-1, -3, -4] * (d.opset >= 11)]), Constant(3), Constant([0.5, 2], np.float32)]


@makes("Range", 12)
def numbers_in_a_range(d):
    if d.int(0, 1):
        return [Constant(value) for value in (d.int(-5, 5), d.int(-9, 9), d.pick(1, 2, -1, -3))]
    return [
        Constant(value, np.float32) for value in (d.pick(0, 0.1), d.pick(0.3, 0.7, 1), d.pick(0.1, 0.2, 0.3))
    ]


@makes("Resize", 40)
def resize(d):
    x, mode = d.floats(1, 2, *d.ints(2, 15, 2)), d.pick("nearest", "nearest", "linear", "cubic")
    scales = Constant(
        [1, 1, *(d.pick(1 / 3, 0.2, 0.7, 0.6, 0.5, 1, 1.1, 1.5, 5 / 3, 2, 3) for _ in "hw")], np.float32
    )
    d.set(mode=mode)
    if d.opset < 11:
        return [x, scales]
    ways = ["half_pixel", "pytorch_half_pixel", "asymmetric", "half_pixel_symmetric"][: 3 + (d.opset >= 19)]
    d.maybe(nearest_mode=d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"))
    if mode == "cubic":
        d.maybe(cubic_coeff_a=-0.5, exclude_outside=d.int(0, 1))
    nothing = Constant([], np.float32)
    if d.int(0, 1):
        d.maybe(coordinate_transformation_mode=d.pick(*ways))
        return [x, nothing, scales]
    d.maybe(coordinate_transformation_mode=d.pick(*ways, "align_corners"))
    return [x, nothing, nothing if d.opset < 13 else None, Constant([1, 2, *d.ints(1, 20, 2)])]


@makes("Upsample", 10)
def upsample(d):
    d.maybe(mode=d.pick("nearest", "linear"))
    scales = [1.0, 1.0, *(d.pick(1.0, 1.1, 1.5, 5 / 3, 2.0, 3.0) for _ in "hw")]
    return [d.floats(1, 2, *d.ints(1, 9, 2)), *d.setting("scales", scales, np.float32)]


@makes("GridSample", 8)
def sample(d):
    d.maybe(align_corners=d.int(0, 1), padding_mode=d.pick("zeros", "border", "reflection"), mode="nearest")
    return [d.floats(2, 2, 4, 5), d.floats(2, 3, 3, 2)]


def windows(d, rank):
    sizes = d.ints(1, 3, rank)
    d.set(kernel_shape=sizes)
    d.maybe(strides=d.ints(1, 4, rank))
    if d.int(0, 2):
        d.maybe(
            pads=[d.int(0, size - 1) for size in sizes * 2],
            dilations=d.ints(1, 2, rank),
            ceil_mode=d.int(0, 1),
        )
    else:
        d.set(auto_pad=d.pick("VALID", "SAME_UPPER", "SAME_LOWER"))
    return sizes


@makes("MaxPool AveragePool LpPool", 10)
def pool(d):
    rank = d.int(1, 2)
    windows(d, rank)
    d.maybe(count_include_pad=d.int(0, 1), p=d.int(1, 3))
    return [d.floats(1, 2, *d.ints(5, 8, rank))]


@makes("Conv ConvTranspose", 12)
def convolution(d):
    rank, groups = d.int(1, 2), d.int(1, 2)
    sizes = windows(d, rank)
    d.set(group=groups)
    return [d.floats(2, 4, *d.ints(5, 7, rank)), d.floats(4, 4 // groups, *sizes), d.floats(4)]


@makes("Gemm", 4)
def product(d):
    d.maybe(alpha=0.5, beta=d.pick(0.0, 2.0), transA=d.int(0, 1), transB=d.int(0, 1))
    return [d.floats(3, 3), d.floats(3, 3), d.floats(*d.pick([], [3], [3, 1], [3, 3]))]


@makes("BatchNormalization InstanceNormalization LayerNormalization LRN PRelu")
def layer(d):
    d.maybe(epsilon=0.1, alpha=0.3, beta=0.5, bias=2.0)
    d.set(size=3)
    count = onnx.defs.get_schema(d.operator, d.opset).min_input
    return [d.floats(2, 3, 2, 3), *(abs(d.floats(3)) for _ in range(count - 1))]


def model_of(d, inputs, is_dynamic):
    """Constants are nodes, and so never weights. With `is_dynamic`, the first input's sizes are symbols."""
    names, outputs = (
        [f"x{at}" * (x is not None) for at, x in enumerate(inputs)],
        [f"y{at}" for at in range(d.outputs)],
    )
    nodes, given = [], {}
    for name, x in zip(names, inputs, strict=True):
        if isinstance(x, Constant):
            nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(x.array)))
        elif x is not None:
            given[name] = x
    nodes.append(helper.make_node(d.operator, names, outputs, **d.attributes))
    ports = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"n{axis}" for axis in range(x.ndim)] if is_dynamic and name == "x0" else x.shape,
        )
        for name, x in given.items()
    ]
    graph = helper.make_graph(nodes, "g", ports, [helper.make_empty_tensor_value_info(y) for y in outputs])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", d.opset)], ir_version=10), given


def in_onnxruntime(model, given):
    """Nothing, for a node that it does not take."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, given)
    except Exception as error:
        assert "ONNXRuntimeError" in str(error)
        return None


@pytest.mark.parametrize("operator", MAKERS)
def test_an_operator_agrees_with_onnxruntime(operator, tmp_path):
    (maker, count), path, agreed, faults = MAKERS[operator], tmp_path / "node.onnx", 0, []
    schemas = [onnx.defs.get_schema(operator, opset) for opset in OPSETS if onnx.defs.has(operator, opset)]
    opsets = sorted({max(schema.since_version, OPSETS[0]) for schema in schemas if not schema.deprecated})
    for opset, seed in ((opset, seed) for opset in opsets for seed in range(count * EFFORT)):
        d = Draw(operator, opset, seed)
        inputs = maker(d)
        model, given = model_of(d, inputs, operator in ("Slice", "Pad", "TopK") and seed % 2)
        if (expected := in_onnxruntime(model, given)) is None:
            continue
        onnx.save(model, path)
        try:
            for ours, theirs in zip(anfora.load(path, threads=1)(**given), expected, strict=True):
                if theirs.dtype.kind == "f":
                    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-5, strict=True)
                else:
                    np.testing.assert_array_equal(ours, theirs, strict=True)
            agreed += 1
        except (AssertionError, anfora.Error) as error:
            if "runtimes disagree on `auto_pad`" not in str(error):
                faults.append(f"{onnx.printer.to_text(model)}{error}")
    assert not faults, f"{agreed} agree, and {len(faults)} differ:\n" + "\n".join(faults[:3])
    assert agreed > 0
