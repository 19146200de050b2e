import json
import os
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray

from anfora import _native
from anfora._arrays import pack, pack_call, unpack

Path = str | os.PathLike[str]


class Settings(NamedTuple):
    """How a model is compiled and where it runs."""

    device: str
    threads: int | None
    seed: int
    disable: Sequence[str]
    rules: Path | None
    memory_budget: int | None


def patterns_in(patterns: str | Sequence[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def count(name: str, value: int, least: int) -> int:
    """Checks a whole number, which the native module would refuse with an error of another kind."""
    if not isinstance(value, Integral) or not least <= value < 2**63:
        raise _native.Error(f"`{name}` must be a whole number from {least}, but is {value!r}")
    return int(value)


def budget(memory_budget: int | None) -> int | None:
    return None if memory_budget is None else count("memory_budget", memory_budget, 1)


class Port(NamedTuple):
    """An input or an output. A size that is not fixed is a string."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


def _ports(described: list[tuple[str, str, list[str]]]) -> tuple[Port, ...]:
    return tuple(
        Port(name, dtype, tuple(int(size) if size.isdigit() else size for size in shape))
        for name, dtype, shape in described
    )


class Weights(Mapping[str, NDArray[Any]]):
    """A model's weights by name. Reading gives a read-only copy; assigning replaces the weight."""

    def __init__(self, model: _native.Model) -> None:
        self._model = model
        self._names = dict.fromkeys(model.weight_names())

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._names:
            raise KeyError(name)
        array = unpack(self._model.weight(name))
        array.flags.writeable = False
        return array

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        self._model.set_weight(name, pack(name, value))

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Model:
    """A graph and its weights, as `load` gives them."""

    def __init__(self, native: _native.Model) -> None:
        self._native = native
        self.inputs = _ports(native.inputs())
        self.outputs = _ports(native.outputs())
        self._weights = Weights(native)

    @property
    def weights(self) -> Weights:
        return self._weights

    def __call__(self, /, *args: ArrayLike, **kwargs: ArrayLike) -> tuple[NDArray[Any], ...]:
        """Computes the outputs from inputs given by position or by name."""
        inputs = pack_call([port.name for port in self.inputs], args, kwargs)
        return tuple(map(unpack, self._native.run(inputs)))

    def predict(
        self, /, *args: ArrayLike, batch_size: int = 32, **kwargs: ArrayLike
    ) -> tuple[NDArray[Any], ...]:
        """The outputs for any number of rows, with dropout off and running statistics. Nothing changes."""
        inputs = pack_call([port.name for port in self.inputs], args, kwargs)
        return tuple(map(unpack, self._native.predict(inputs, count("batch_size", batch_size, 1))))

    @property
    def layout(self) -> dict[str, Any]:
        """How `anfora train` read the model's data: its `features` and `classes`, among others."""
        return dict(json.loads(self._native.layout() or "{}"))

    def verify(self, /, *args: ArrayLike, steps: int = 1, **kwargs: ArrayLike) -> str:
        """Compares calls of a copy of the model with the unoptimised f64 reference, and gives a summary.

        A disagreement raises an `Error` that names the first pass at fault.
        """
        return self._native.verify(pack_call([port.name for port in self.inputs], args, kwargs), steps)

    def explain(self, /, *args: ArrayLike, **kwargs: ArrayLike) -> str:
        """An HTML page on how the model is compiled for these inputs, with each kernel timed."""
        return self._native.explain(pack_call([port.name for port in self.inputs], args, kwargs))

    def with_head(self, head: str) -> "Model":
        """A new model that runs this one and then `head`, which is written in the text form.

        Each of the head's parameters names an output or an input of this model.
        """
        return Model(self._native.with_head(head))

    def with_new_head(self, outputs: int) -> "Model":
        """A new model whose last linear layer has this many outputs, and starts afresh.

        An encoder, which has no such layer, gets one on the mean of its output over the attention mask.
        """
        return Model(self._native.with_new_head(count("outputs", outputs, 1)))

    def with_lora(
        self, patterns: str | Sequence[str], *, rank: int = 8, alpha: float | None = None
    ) -> "Model":
        """A new model with LoRA on each weight of a matmul that a pattern matches.

        Its factors count `alpha / rank` times, by default once. A trainer trains only them, unless told
        otherwise, and `save` merges them into their weights, or writes them beside those that are quantised.
        """
        rank = count("rank", rank, 1)
        return Model(self._native.with_lora(patterns_in(patterns), rank, rank if alpha is None else alpha))

    def save(self, path: Path, *, original: Path | None = None) -> None:
        """Writes the weights (.safetensors), or the model with them (.anf, or .onnx if it came from one).

        With `original`, it writes a copy of that ONNX file with this model's weights.
        """
        self._native.save(path, original)

    def load_weights(self, path: Path) -> None:
        """Replaces weights by those of the same names in a .safetensors, .npz, .ckpt or .anfora file."""
        self._native.load_weights(path)


def load(
    path: Path,
    *,
    device: str = "cpu",
    threads: int | None = None,
    seed: int = 0,
    disable: Sequence[str] = (),
    rules: Path | None = None,
    memory_budget: int | None = None,
    update_batch_norm: bool = False,
) -> Model:
    """Reads a model, in the format that its extension names.

    `seed` is for weights that start at random values. `disable` names optimisations to switch off.
    `rules` is a file of rewrite rules to apply as well. `memory_budget` is the most bytes that a step's
    temporaries may take. With `update_batch_norm`, an ONNX model's batch norms train as PyTorch's do.
    """
    settings = Settings(device, threads, seed, disable, rules, budget(memory_budget))
    return Model(_native.Model(path, settings, update_batch_norm))


def verify_rules(path: Path, *, seed: int = 0) -> str:
    """Tries each rule of a file on random shapes and values, and gives a summary.

    An unsound rule raises an `Error` with a counter-example, and so does one that no case matches.
    """
    return _native.verify_rules(path, seed)
