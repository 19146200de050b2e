"""Under caps on memory and time, each stated limit is refused by name, and so is what does not fit."""

import numpy as np
import onnx
import onnx.parser
import pytest
import safetensors.numpy
from hosted import run
from onnx import helper, numpy_helper

pytestmark = pytest.mark.needs("Linux")


def main(body, before="", ty="f32[2]"):
    return f"{before} fn main(x: {ty}) {{ {body} }}"


def nested_calls(depth, first, each):
    """Functions `g0` to `g{depth}`, each of which calls the one before it where `each` says `f`."""
    rest = "".join(f"fn g{at + 1}(x) {{ {each.replace('f(', f'g{at}(')} }}" for at in range(depth))
    return main(f"g{depth}(x)", f"fn g0(x) {{ {first} }} {rest}")


def onnx_functions(depth, calls):
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    bodies = ["b = Neg(a)"] + [
        f"b = local.f{at}(a)" if calls == 1 else f"c = local.f{at}(a)  b = local.f{at}(c)"
        for at in range(depth)
    ]
    functions = "".join(f"{head} f{at} (a) => (b) {{ {body} }}" for at, body in enumerate(bodies))
    graph = f"main (float[2] x) => (float[2] y) {{ y = local.f{depth}(x) }}"
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18, "local": 1]> {graph} {functions}'
    )


def mindir_functions(depth, calls):
    def field(number, data):
        data, size = (data.encode() if isinstance(data, str) else data), len(data)
        return bytes([number << 3 | 2, size & 127 | 128, size >> 7]) + data

    def graph(at):
        node = field(2, "y") + field(4, f"REF::f{at - 1}" if at else "MakeTuple")
        return field(1, node) * calls + field(2, f"f{at}") + field(6, field(1, "y"))

    return field(7, graph(depth)) + b"".join(field(8, graph(at)) for at in range(depth))


LONG, DEEP, MANY = 20_000, "more than 200 deep", "may hold 1000000 items"
REFUSED = {
    "rank": (main("x", ty=f"f32{[1] * 33}"), "33 axes, and the limit is 32"),
    "elements": (main(f"broadcast(x, shape=[{2**40}, {2**40}, 2])"), "is too large"),
    "a weight": (main("x", f"weight w: f32[{2**40}] = 0;"), "not enough memory"),
    "an output": (main(f"broadcast(x, shape=[{2**40}, 2])"), "not enough memory"),
    "a temporary": (
        main(f"y = broadcast(x, shape=[{2**20}, 2]); z = y @ transpose(y, axes=[1, 0]); sum(z @ z)"),
        "not enough memory",
    ),
    "parentheses": (main("(" * LONG + "x" + ")" * LONG), DEEP),
    "one long sum": (main("x" + " + x" * LONG), DEEP),
    "deep tuples": (main("x = (x,);" * LONG + "x"), DEEP),
    "deep untyped tuples": (main("x = wrap(x);" * LONG + "x", "fn wrap(x) { (x,) }"), DEEP),
    "wide tuples": (main("x = (x, x);" * 60 + "x"), MANY),
    "wide untyped tuples": (main("x = pair(x);" * 60 + "x", "fn pair(x) { (x, x) }"), MANY),
    "wide arguments": (nested_calls(60, "x", "f((x, x))"), MANY),
    "deep closures": (
        main("f = g;" + "f = partial(g, f);" * LONG + "fn() { f(x) }()", "fn g(f, x) { x }"),
        DEEP,
    ),
    "deep function types": (
        main("x", "fn g0() { 1 }" + "".join(f"fn g{at + 1}() {{ g{at} }}" for at in range(LONG))),
        DEEP,
    ),
    "deep calls": (nested_calls(101, "-x", "-f(x)"), "calls nest more than 100 deep"),
    "inlining without the memory": (
        nested_calls(60, "sin(" * 50 + "x" + ")" * 50, "f(f(x))"),
        "not enough memory",
    ),
    "symbolic sizes": (
        main("x", ty="f32[" + " * ".join(f"(n{at} + 1)" for at in range(40)) + "]"),
        "more than 1000 numbers",
    ),
    "deep ONNX functions": (onnx_functions(65, 1), "nest more than 64 deep"),
    "doubling ONNX functions": (onnx_functions(40, 2), "more than 5000000 nodes"),
    "deep MindIR functions": (mindir_functions(151, 1), "nest more than 150 deep"),
}


def outcomes(folder, models, megabytes, seconds):
    """What comes of loading and calling each model, in a process of its own."""
    files = []
    for name, model in models.items():
        if isinstance(model, str):
            name, model = f"{name}.anf", model.encode()
        elif isinstance(model, bytes):
            name = f"{name}.mindir"
        else:
            name, model = f"{name}.onnx", model.SerializeToString()
        (folder / name).write_bytes(model)
        files.append(name)
    script = f"""
        for path in {files}:
            if os.fork() == 0:
                cap({megabytes}, {seconds})
                try:
                    print(anfora.load(path, threads=1)(np.ones(2, np.float32))[0], flush=True)
                except anfora.Error as error:
                    print(repr(str(error)), flush=True)
                os._exit(0)
            if code := os.waitstatus_to_exitcode(os.wait()[1]):
                print("exit code", code, flush=True)
    """
    return dict(zip(models, run(folder, script, seconds=600).splitlines(), strict=True))


def test_each_limit_is_refused_by_name(tmp_path):
    said = outcomes(
        tmp_path, {name: model for name, (model, _) in REFUSED.items()}, megabytes=200, seconds=10
    )
    assert {name: text[:300] for name, text in said.items() if REFUSED[name][1] not in text} == {}


@pytest.mark.slow
def test_inlining_stops_at_its_limit(tmp_path):
    models = {
        "nodes": nested_calls(60, "sin(" * 50 + "x" + ")" * 50, "f(f(x))"),
        "calls that build nothing": nested_calls(60, "x", "f(f(x))"),
    }
    for text in outcomes(tmp_path, models, megabytes=4000, seconds=30).values():
        assert "past 10000000 nodes" in text
    said = outcomes(tmp_path, {"calls": mindir_functions(40, 2)}, megabytes=200, seconds=30)
    assert "more than 2000000 parts" in said["calls"]


def test_what_is_within_the_limits_runs(tmp_path):
    models = {
        "rank": main(f"sum(reshape(x, shape={[1] * 31 + [2]}))"),
        "calls": nested_calls(98, "sum(x)", "-f(x)"),
        "tuples": main("x = (x,);" * 150 + "x = x[0];" * 150 + "sum(x)"),
        # Folded, it would take gigabytes.
        "a large constant": main(f"sum(x) * amax(cast(iota(size={10**8}, dtype=i32) < 5, to=f32))"),
    }
    assert outcomes(tmp_path, models, megabytes=200, seconds=20) == dict.fromkeys(models, "2.0")


def test_a_step_that_does_not_fit_is_an_error_and_changes_nothing(tmp_path):
    script = """
        trainer, twin = start(disable=["blocks"]), start(disable=["blocks"])
        large = np.ones((400_000, 64), np.float32)
        assert trainer.step(x, x) == twin.step(x, x)
        cap(350)
        try:
            trainer.step(large, large)
            sys.exit("it fitted")
        except anfora.Error as error:
            assert "memory" in str(error), error
        assert trainer.step(x, x) == twin.step(x, x)
    """
    run(tmp_path, script)


def sweep(folder, work, caps):
    """Under each cap, `work` must finish or raise an error about memory, and both must happen."""
    script = f"""
        codes = []
        for megabytes in {list(caps)}:
            if os.fork() == 0:
                cap(megabytes)
                try:
                    {work}
                except (anfora.Error, MemoryError) as error:
                    os._exit(3 if "memory" in repr(error).lower() else print(error, flush=True) or 4)
                os._exit(0)
            codes.append(os.waitstatus_to_exitcode(os.wait()[1]))
            if codes[-1] != 3:
                break
        assert set(codes) == {{0, 3}}, codes
    """
    run(folder, script, seconds=600, RUST_BACKTRACE="0")


def test_large_weights_run_out_of_memory_cleanly(tmp_path):
    (tmp_path / "model.anf").write_text(
        "weight w: f32[64, 32768] = 0; fn main(x: f32[n, 64]) { x @ w @ transpose(w, axes=[1, 0]) }"
    )
    # The best weights share their bytes with the model's until the next step.
    work = (
        "t = start(threads=1); t.validate([(x[:2], x[:2])]); t.step(x[:2], x[:2]); t.model.weights['w']; "
        "t.save('step.anfora'); anfora.Trainer.load('step.anfora', threads=1)"
    )
    sweep(tmp_path, work, range(4, 400, 6))


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    ["x = sin(x) * w;" * 4000, "x = layer_norm(attention(x, x, x) * w + x, w, w)[0];" * 150],
    ids=["chain", "layers"],
)
def test_a_long_program_runs_out_of_memory_cleanly(tmp_path, body):
    (tmp_path / "model.anf").write_text(f"weight w: f32[64] = 1; fn main(x: f32[n, 64]) {{ {body} x }}")
    sweep(tmp_path, "start(threads=1).step(x[:2], x[:2])", [round(8 * 1.2**at) for at in range(30)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["raw.onnx", "listed.onnx", "apart.onnx", "w.safetensors", "w.npz", "table.csv"]
)
def test_a_large_file_runs_out_of_memory_cleanly(tmp_path, name):
    w, path = np.zeros((64, 32768), np.float32), tmp_path / name
    (tmp_path / "model.anf").write_text("weight w: f32[64, 32768] = 0; fn main(x: f32[n, 64]) { x @ w }")
    work = f"anfora.load('model.anf').load_weights('{name}')"
    if name.endswith(".onnx"):
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 18]>'
            "main (float[2, 64] x) => (float[2, 32768] y) { y = MatMul(x, w) }"
        )
        listed = helper.make_tensor("w", onnx.TensorProto.FLOAT, w.shape, w.ravel())
        model.graph.initializer.append(listed if name == "listed.onnx" else numpy_helper.from_array(w, "w"))
        onnx.save(model, path, save_as_external_data=name == "apart.onnx", location="data")
        work = f"anfora.load('{name}')"
    elif name == "table.csv":
        (tmp_path / "model.anf").write_text("weight w: f32[3] = 0; fn main(x: f32[n, 3]) { x @ w }")
        path.write_text("a,b,c,y\n" + "1,2,3,4\n" * 200_000)
        command = (
            "anfora train model.anf --data table.csv --target y --loss mse --steps 1 --threads 1 --out run"
        )
        work = f"os._exit(anfora._native.command_line({command.split()}) and 3)"
    elif name == "w.npz":
        np.savez_compressed(path, w=w)
    else:
        safetensors.numpy.save_file({"w": w}, path)
    sweep(tmp_path, work, range(4, 400, 3))
