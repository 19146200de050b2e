from numpy.typing import ArrayLike

from anfora import _native, optim
from anfora._arrays import pack_call
from anfora._model import Model


class Trainer:
    """A compiled training step, which updates the model's weights in place.

    `loss` is `cross-entropy`, `binary-cross-entropy`, `mse` or `l1`, between the model's first output
    and a target, or `output` or `None` where that output is the loss. The optimizer's settings are read
    at every step, so a schedule only has to assign `optimizer.lr`.
    """

    def __init__(
        self,
        model: Model,
        loss: str | None = "cross-entropy",
        optimizer: optim.Optimizer | None = None,
        *,
        max_grad_norm: float | None = None,
    ) -> None:
        self._model = model
        self.optimizer = optimizer or optim.AdamW()
        self.max_grad_norm = max_grad_norm
        self._native = _native.Trainer(model._native, loss or "output", *self._described())
        self._names = [name for name, _, _ in self._native.batch()]

    @property
    def model(self) -> Model:
        return self._model

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return self._native.steps()

    def step(self, /, *args: ArrayLike, **kwargs: ArrayLike) -> float:
        """Takes one step on the model's inputs and `target`, and gives the loss before it.

        A step that fails, even by a loss that is not finite, changes nothing.
        """
        return self._native.step(pack_call(self._names, args, kwargs), *self._described())

    def loss(self, /, *args: ArrayLike, **kwargs: ArrayLike) -> float:
        """The loss on a batch, with no step taken."""
        return self._native.loss(pack_call(self._names, args, kwargs))

    def verify(self, /, *args: ArrayLike, steps: int = 3, **kwargs: ArrayLike) -> str:
        """Compares steps on a copy of the weights with the unoptimised f64 reference, and gives a summary.

        A disagreement raises an `Error` that names the first pass at fault.
        """
        return self._native.verify(pack_call(self._names, args, kwargs), steps)

    def explain(self, /, *args: ArrayLike, **kwargs: ArrayLike) -> str:
        """An HTML page on how the step is compiled for this batch, with each kernel timed."""
        return self._native.explain(pack_call(self._names, args, kwargs))

    def _described(self) -> tuple[str, list[tuple[str, float]]]:
        if not isinstance(self.optimizer, optim.Optimizer):
            raise _native.Error(f"the optimizer must come from anfora.optim, but is {self.optimizer!r}")
        settings = self.optimizer._settings()
        if self.max_grad_norm is not None:
            settings["max_grad_norm"] = self.max_grad_norm
        return self.optimizer._name, list(settings.items())
