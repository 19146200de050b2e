"""A branch or a loop as one operator, which holds the calls of its two functions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from anfora.torch._tape.meta import Meta
from anfora.torch._tape.operators import Operator

if TYPE_CHECKING:
    from anfora.torch._tape.rules import Rule


class BodyCall(NamedTuple):
    rule: "Rule"
    operands: tuple[int, ...]
    results: tuple[int, ...]
    # As text too, which tells the two zeros apart.
    numbers: tuple[Any, ...]
    spelled: str
    origin: str


@dataclass(frozen=True)
class Body:
    """Its tensors are numbered from its parameters on. Its Python numbers are constants."""

    parameters: int
    calls: tuple[BodyCall, ...]
    results: tuple[int, ...]
    metas: Sequence[Meta] = field(compare=False)


class Control(Operator):
    """It takes two lists: the condition or the carried tensors, and those that the bodies use besides."""

    def __init__(self, name: str, bodies: tuple[Body, Body]) -> None:
        super().__init__(f"control.{name}")
        self._bodies, self.lifts = bodies, [None, None]

    def __hash__(self) -> int:
        return hash((self.name, self._bodies))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Control) and (self.name, self._bodies) == (other.name, other._bodies)

    def fake(self, *args: Any, **kwargs: Any) -> Any:
        last = self._bodies[1]
        return [last.metas[at].densely().empty() for at in last.results]

    def arguments(self, args: Any, kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        return [("", value) for value in (*args, *self._bodies)]
