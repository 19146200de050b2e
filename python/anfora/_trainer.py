import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray

from anfora import _native, optim
from anfora._arrays import Incoming, pack_call, unpack
from anfora._model import Model, Path, Settings, budget, count, patterns_in
from anfora._ranks import TIMEOUT, Mpi

_Hyperparameters = tuple[list[tuple[str, list[tuple[str, float]]]], tuple[str, int, int, float, int]]


class Scores(NamedTuple):
    """`accuracy` is the share of right answers, for the two cross-entropies."""

    loss: float
    accuracy: float | None


class Trainer:
    """A compiled training step, which updates the model's weights in place.

    `loss` is `cross-entropy`, `binary-cross-entropy`, `mse` or `l1`, between the model's first output
    and a target, or `output` or `None` where that output is the loss. The optimizer's settings and the
    schedule are read at every step, so assigning `optimizer.lr` is a schedule too.

    With `accumulate=n`, every nth step makes an update, with the mean gradient. `train`, `freeze` and
    `no_decay` take patterns of weights' names: runs of their dotted parts, with `*` for any characters.

    With `precision="bf16"`, the step's matmuls take bf16 operands, and the parameters stay in f32.

    With `comm`, an mpi4py communicator, its ranks take each step together, each on its own rows. A step
    fails if some rank has not answered in `timeout` seconds. With `shard`, each keeps only its own part of
    the optimizer's state, and so all must call `save`.
    """

    def __init__(
        self,
        model: Model,
        loss: str | None = "cross-entropy",
        optimizer: optim.Optimizer | None = None,
        *,
        max_grad_norm: float | None = None,
        schedule: optim.Schedule | None = None,
        accumulate: int = 1,
        class_axis: int | None = None,
        precision: str = "f32",
        train: str | Sequence[str] = (),
        freeze: str | Sequence[str] = (),
        no_decay: str | Sequence[str] = (),
        comm: Any = None,
        timeout: float = TIMEOUT,
        shard: bool = False,
    ) -> None:
        # One, or for a step from PyTorch one for each group of parameters.
        self.optimizers = [optimizer or optim.AdamW()]
        self.max_grad_norm = max_grad_norm
        self.schedule = schedule or optim.Schedule()
        # The caller's own facts, which are saved and restored with the trainer.
        self.notes: dict[str, str] = {}
        patterns = patterns_in(train), patterns_in(freeze), patterns_in(no_decay)
        accumulate = count("accumulate", accumulate, 1)
        native = _native.Trainer(
            model._native,
            loss or "output",
            self._hyperparameters(),
            accumulate,
            patterns,
            class_axis,
            str(precision),
        )
        self._wrap(native, model)
        self._join(comm, timeout, shard)
        for warning in model._native.warnings():
            warnings.warn(warning.replace("--update-batch-norm", "`update_batch_norm=True`"), stacklevel=2)

    def _wrap(self, native: _native.Trainer, model: Model) -> None:
        self._native, self._model = native, model
        self._names = [name for name, _, _ in native.batch()]

    def _join(self, comm: Any, timeout: float, shard: bool) -> None:
        self._is_sharded = shard
        if comm is not None or shard:
            self._native.join(Mpi(comm, timeout), shard)

    @classmethod
    def load(
        cls,
        path: Path,
        *,
        device: str = "cpu",
        threads: int | None = None,
        disable: Sequence[str] = (),
        rules: Path | None = None,
        memory_budget: int | None = None,
        comm: Any = None,
        timeout: float = TIMEOUT,
        shard: bool = False,
    ) -> "Trainer":
        """Reads what `save`, `anfora export` or PyTorch's `step.export` wrote, or a run's checkpoint."""
        native = _native.Trainer.load(
            path, Settings(device, threads, 0, disable, rules, budget(memory_budget))
        )
        trainer = cls.__new__(cls)
        trainer._wrap(native, Model(native.model()))
        trainer._join(comm, timeout, shard)
        trainer.optimizers = []
        trainer._read_hyperparameters()
        return trainer

    def save(self, path: Path) -> None:
        """Writes all that training needs to go on to an .anfora or .safetensors file, whole or not at all."""
        if not all(isinstance(text, str) for note in self.notes.items() for text in note):
            raise _native.Error("the keys and values of `notes` must be strings")
        self._native.save(path, self._hyperparameters(), self.notes, self._is_sharded)

    def restore(self, path: Path) -> None:
        """Goes back to what `save` wrote, so that the same batches give the same bits as an unbroken run.

        The file of another model, loss or kind of optimizer is refused, and nothing changes.
        """
        self._native.restore(path)
        self._read_hyperparameters()

    @property
    def model(self) -> Model:
        return self._model

    @property
    def optimizer(self) -> optim.Optimizer:
        """The first of `optimizers`."""
        return self.optimizers[0]

    @optimizer.setter
    def optimizer(self, optimizer: optim.Optimizer) -> None:
        self.optimizers[0] = optimizer

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return self._native.steps()

    @property
    def examples(self) -> int:
        """How many rows they took, which says where in its data a restored run goes on."""
        return self._native.examples()

    def step(self, /, *args: ArrayLike, **kwargs: ArrayLike) -> float:
        """Takes one step on the model's inputs and `target`, and gives the loss before it.

        A step that fails changes nothing. The error names what makes a loss or a gradient not finite.
        """
        return self._native.step(lambda: (pack_call(self._names, args, kwargs), self._hyperparameters()))

    def flush(self) -> None:
        """Makes an update from the steps accumulated since the last one. Call it when training ends."""
        self._native.flush(self._hyperparameters())

    def loss(self, /, *args: ArrayLike, **kwargs: ArrayLike) -> float:
        """The loss on a batch, as `evaluate` finds it."""
        return self._native.evaluate(pack_call(self._names, args, kwargs), False)[0].values()[0]

    def evaluate(self, /, *args: ArrayLike, **kwargs: ArrayLike) -> tuple[Scores, tuple[NDArray[Any], ...]]:
        """The scores and the model's outputs for a batch. Dropout is off, and nothing changes."""
        scores, outputs = self._native.evaluate(pack_call(self._names, args, kwargs), True)
        return Scores(*scores.values()), tuple(map(unpack, outputs))

    def validate(self, batches: Iterable[Sequence[ArrayLike] | Mapping[str, ArrayLike]]) -> Scores:
        """The scores over all rows. Weights that give the lowest loss so far are kept for `restore_best`."""

        def packed(batch: Sequence[ArrayLike] | Mapping[str, ArrayLike]) -> list[Incoming]:
            return (
                pack_call(self._names, (), batch)
                if isinstance(batch, Mapping)
                else pack_call(self._names, batch, {})
            )

        parts = [self._native.evaluate(packed(batch), False)[0] for batch in batches]
        return Scores(*self._native.conclude_validation(parts).values())

    @property
    def best(self) -> tuple[int, float] | None:
        """The number of steps at which `validate` found its lowest loss, and that loss."""
        return self._native.best()

    @property
    def stalled(self) -> int:
        """How many validations in a row have failed to lower that loss. Stop early when it is too many."""
        return self._native.stalled()

    def restore_best(self) -> None:
        """Gives the model the weights that it had at its best validation."""
        self._native.restore_best()

    def peak_memory(self, /, *args: ArrayLike, **kwargs: ArrayLike) -> int:
        """The bytes that a step on this batch needs for its temporaries. The step is not taken."""
        return self._native.peak_memory(pack_call(self._names, args, kwargs))

    def summary(self) -> str:
        """A table of the model's weights, with what a step does to each."""
        return self._native.summary().replace("--train", "`train`")

    def curve(self) -> str:
        """The losses of the steps and of the validations, as an SVG image."""
        return self._native.curve()

    def verify(self, /, *args: ArrayLike, steps: int = 3, **kwargs: ArrayLike) -> str:
        """Compares steps on a copy of the weights with the unoptimised f64 reference, and gives a summary.

        A disagreement raises an `Error` that names the first pass at fault.
        """
        return self._native.verify(pack_call(self._names, args, kwargs), steps)

    def explain(self, /, *args: ArrayLike, **kwargs: ArrayLike) -> str:
        """An HTML page on how the step is compiled for this batch, with each kernel timed."""
        return self._native.explain(pack_call(self._names, args, kwargs))

    def _hyperparameters(self) -> _Hyperparameters:
        clipping = [] if self.max_grad_norm is None else [("max_grad_norm", self.max_grad_norm)]
        for optimizer in self.optimizers:
            if not isinstance(optimizer, optim.Optimizer):
                raise _native.Error(f"the optimizer must come from anfora.optim, but is {optimizer!r}")
        if not isinstance(schedule := self.schedule, optim.Schedule):
            raise _native.Error(f"the schedule must be an anfora.optim.Schedule, but is {schedule!r}")
        return (
            [(each._name, [*each._settings().items(), *clipping]) for each in self.optimizers],
            (schedule.decay, schedule.warmup, schedule.steps, schedule.floor, schedule.start),
        )

    def _read_hyperparameters(self) -> None:
        """An optimizer is changed in place, since its maker may go on assigning to it."""
        spelled, (decay, warmup, steps, floor, start) = self._native.hyperparameters()
        read = []
        for name, pairs in spelled:
            settings = dict(pairs)
            self.max_grad_norm = settings.pop("max_grad_norm", None)
            read.append(optim._optimizer(name, settings))
        for old, new in zip(self.optimizers, read, strict=False):
            for field in fields(new):
                setattr(old, field.name, getattr(new, field.name))
        self.optimizers = self.optimizers or read
        self.schedule = optim.Schedule(decay, warmup=warmup, steps=steps, floor=floor, start=start)
        self.notes = self._native.notes()
