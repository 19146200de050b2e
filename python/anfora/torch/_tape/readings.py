"""What a call has read of its tensors' values, for a dry run to take the same path by."""

from collections import defaultdict
from typing import Any, NamedTuple

# A bound leaves this much more room than the largest count so far, and this many elements more.
_MARGIN, _SPARE = 1.5, 16
_PARTS = 64


class Count(NamedTuple):
    """A size that has come from data, such as the number of a mask's true elements."""

    value: int
    # The length of the first axis of what was counted, and the number of its elements.
    rows: int
    elements: int

    def like(self, rows: int, elements: int) -> int:
        """What it might have been for a tensor of another size."""
        return rows if self.value == self.rows else self.value * elements // max(self.elements, 1)


class Readings:
    """Each is kept under its line of code, in order."""

    def __init__(self) -> None:
        self.values: dict[str, list[Any]] = defaultdict(list)
        self.counts: dict[str, list[Count]] = defaultdict(list)


class Counted:
    """What the calls of one function have counted."""

    def __init__(self) -> None:
        # Of the latest call that has counted anything.
        self.latest: Readings | None = None
        self._shares: dict[str, float] = {}

    def note(self, readings: Readings, origin: str, count: Count) -> None:
        self.latest = readings
        readings.counts[origin].append(count)
        self._shares[origin] = max(self._shares.get(origin, 0), count.value / max(count.elements, 1))

    def bound(self, origin: str, elements: Any, margin: float = _MARGIN) -> Any:
        """The room for a count at this line."""
        return elements * (int(self._shares.get(origin, 1) * margin * _PARTS) + 1) // _PARTS + _SPARE
