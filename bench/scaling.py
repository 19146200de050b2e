"""Shows that the time and memory of compiling a step grow in proportion to the model. Needs Linux or macOS.

python bench/scaling.py

Each model is compiled in a process of its own, at a usual size and at ten times that. The weights are kept
narrow, so that the memory is the compiler's, and the batch is large enough to be run in blocks.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import anfora

# Ten times the model may cost this many times as much and count as linear, since it misses the caches more.
MOST_GROWTH = 20
WIDTH = 32

LAYER = """
fn heads(x) { transpose(reshape(x, shape=[-1, 128, 4, 8]), axes=[0, 2, 1, 3]) }
fn layer(x, q, k, v, o, up, down, gain, bias) {
  h = layer_norm(x, gain, bias)[0];
  h = attention(heads(h @ q), heads(h @ k), heads(h @ v), causal=true);
  x = x + reshape(transpose(h, axes=[0, 2, 1, 3]), shape=[-1, 128, 32]) @ o;
  x + gelu(layer_norm(x, gain, bias)[0] @ up + bias) @ down
}
"""


def transformer(layers: int) -> str:
    shapes = {name: [WIDTH, WIDTH] for name in ("q", "k", "v", "o", "up", "down")}
    shapes |= {"gain": [WIDTH], "bias": [WIDTH]}
    weights = [f"weight {name}{at}: f32{shapes[name]} = 0.01;" for at in range(layers) for name in shapes]
    calls = [f"x = layer(x, {', '.join(f'{name}{at}' for name in shapes)});" for at in range(layers)]
    return "\n".join([*weights, LAYER, f"fn main(x: f32[n, 128, {WIDTH}]) {{", *calls, "x }"])


def chain(nodes: int) -> str:
    body = "x = sin(x) * w;\n" * (nodes // 2)
    return f"weight w: f32[{WIDTH}] = 1; fn main(x: f32[n, 128, {WIDTH}]) {{ {body} x }}"


def megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def cost(path: Path) -> tuple[float, float]:
    """The processor seconds and the megabytes from a file to a loaded program."""
    x = np.zeros((8, 128, WIDTH), np.float32)
    memory, start = megabytes(), time.process_time()
    anfora.Trainer(anfora.load(path, threads=1), "mse").peak_memory(x, x)
    return time.process_time() - start, megabytes() - memory


def main() -> int:
    is_linear = True
    for build, unit, usual in [(transformer, "layers", 24), (chain, "nodes", 10_000)]:
        costs = []
        for size in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(1) as pool:
                (path := Path(folder, "model.anf")).write_text(build(size))
                costs.append(pool.apply(cost, [path]))
            print(
                f"{build.__name__:12}{size:7} {unit:7}{costs[-1][0]:7.2f} s{costs[-1][1]:6.0f} MB", flush=True
            )
        is_linear &= all(large <= MOST_GROWTH * small for small, large in zip(*costs, strict=True))
    print(f"ten times the model costs at most {MOST_GROWTH} times the time and memory: {is_linear}")
    return 0 if is_linear else 1


if __name__ == "__main__":
    sys.exit(main())
