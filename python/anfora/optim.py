"""Optimizers and schedules for `anfora.Trainer`.

There is a class for each entry in the compiler's table of optimizers, such as `SGD` and `AdamW`.
RMSProp and FTRL follow MindSpore's formulas, the others PyTorch's.
`weight_decay` adds that multiple of the parameter to its gradient, except in AdamW.
"""

from dataclasses import KW_ONLY, dataclass, field, fields, make_dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from anfora._model import count
from anfora._native import OPTIMIZERS


@dataclass(slots=True)
class Optimizer:
    _name: ClassVar[str]
    lr: float

    def _settings(self) -> dict[str, float]:
        settings = {field.name: getattr(self, field.name) for field in fields(self)}
        if "betas" in settings:
            settings["beta1"], settings["beta2"] = settings.pop("betas")
        return settings

    if TYPE_CHECKING:
        # The other settings are known only at run time.
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


def _as_fields(settings: dict[str, Any], switches: set[str]) -> dict[str, Any]:
    """As in PyTorch, `beta1` and `beta2` are one pair."""
    found: dict[str, Any] = {}
    for name, value in settings.items():
        if name in ("beta1", "beta2") and {"beta1", "beta2"} <= settings.keys():
            found["betas"] = settings["beta1"], settings["beta2"]
        else:
            found[name] = bool(value) if name in switches else value
    return found


def _class_of(title: str, about: str, settings: list[tuple[str, float, bool, bool]]) -> type[Optimizer]:
    switches = {name for name, _, is_switch, _ in settings if is_switch}
    defaults = _as_fields({name: default for name, default, *_ in settings}, switches)
    # Only what comes in PyTorch's order may be given by position.
    positional = 2 if list(defaults)[1] == "momentum" else 1
    members = [
        (name, type(default), field(default=default, kw_only=at >= positional))
        for at, (name, default) in enumerate(defaults.items())
    ]
    namespace = {"_name": title.lower(), "__doc__": about}
    kind = make_dataclass(title, members, bases=(Optimizer,), namespace=namespace, slots=True)
    kind.__module__ = __name__
    return kind


_CLASSES = {kind._name: kind for kind in (_class_of(*entry) for entry in OPTIMIZERS)}
globals().update((kind.__name__, kind) for kind in _CLASSES.values())
__all__ = ["Optimizer", "Schedule"]
__all__ += [kind.__name__ for kind in _CLASSES.values()]

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


def _optimizer(name: str, settings: dict[str, Any]) -> Optimizer:
    """The optimizer that has this `_name` and these `_settings`."""
    kind = _CLASSES[name]
    return kind(**_as_fields(settings, {field.name for field in fields(kind) if field.type is bool}))


@dataclass(frozen=True, slots=True)
class Schedule:
    """The share of the optimizer's learning rate that each step uses.

    Over `warmup` steps it rises evenly from `1 / (warmup + 1)`. Then it stays `constant`, or falls on a
    `linear` or `cosine` curve to `floor`, after `steps` in all. It begins after the trainer's step `start`.
    """

    decay: str = "constant"
    _: KW_ONLY
    warmup: int = 0
    steps: int = 0
    floor: float = 0.0
    start: int = 0

    def __post_init__(self) -> None:
        for name in ("warmup", "steps", "start"):
            count(name, getattr(self, name), 0)
