"""Where a forward pass is cut for memory's or time's sake. A cut is the depth of the first call after it."""

import itertools
import sys
from collections.abc import Collection, Iterable

from anfora.torch._tape.call import Call, Kind
from anfora.torch._tape.tape import Node, Tape, history

# Each piece costs a program, and a gradient for each tensor that enters it.
_MAX_PIECES = 8
# A smaller result costs too little to be left out.
_LARGE_BYTES = 1 << 20


def checkpoints(tape: Tape) -> list[range]:
    """The depths that each outermost checkpoint spans."""
    ends, level = [], 0
    for call in tape.calls:
        if call.kind is Kind.CHECKPOINT:
            # A flush inside a checkpoint leaves an end without its start.
            before, level = level, max(level + (1 if call.detail else -1), 0)
            ends += [call.depth] * (bool(before) != bool(level))
    return list(map(range, ends[::2], [*ends[1::2], sys.maxsize]))


def between_buckets(tape: Tape, bucket_bytes: int) -> list[int]:
    """Pieces with about a bucket of parameters each, cut where the least memory passes between them."""
    calls = [call for call in tape.calls if call.kind is not Kind.BORROW]
    unmet = {slot for slot in tape.borrowed if tape.makers[slot].detail.is_parameter and tape.node(slot)}
    size = max(bucket_bytes, _bytes(tape, unmet) // _MAX_PIECES)
    last_uses = {slot: call for call in calls for slot in call.operands}
    # For each call that is the first to use a parameter: the parameters before it, what passes, its depth.
    places, passing, total = [], set[int](), 0
    for call in calls:
        if new := unmet.intersection(call.operands):
            places.append((total, _bytes(tape, passing), call.depth))
            total, unmet = total + _bytes(tape, new), unmet - new
        passing = {slot for slot in [*passing, *call.results] if last_uses.get(slot, call) is not call}
    cuts, start = [], 0
    while later := [place for place in places if start + size <= place[0] <= total - size // 2]:
        near = itertools.takewhile(lambda place: place[0] <= later[0][0] + size // 2, later)
        start, _, depth = min(near, key=lambda place: place[1])
        cuts.append(depth)
    return cuts


def before_head(tape: Tape, held: Collection[Node]) -> int | None:
    """Where the largest result first gets its size, if all that is read from there on is smaller.

    That is a language model's last layer. Its operands are cheaper to keep than its logits.
    """
    largest = max(held, key=lambda node: tape.metas[node.slot].span)
    count = tape.metas[largest.slot].count

    def is_large(node: Node) -> bool:
        return node.call.kind is Kind.OPERATOR and tape.metas[node.slot].count >= count

    if not (large := list(filter(is_large, history([largest], is_large)))):
        return None
    tail = {call: None for call in tape.calls if call.depth >= large[0].call.depth}
    read = {
        slot
        for call in tail
        for slot in call.operands
        if tape.makers[slot] not in tail or tape.makers[slot].kind is Kind.BORROW
    }
    is_cheaper = max(_bytes(tape, read), _LARGE_BYTES) < tape.metas[largest.slot].span
    return large[0].call.depth if is_cheaper else None


def is_within(calls: list[Call], spans: Iterable[range]) -> bool:
    return any(call.depth in span for span in spans for call in calls)


def _bytes(tape: Tape, slots: Iterable[int]) -> int:
    return sum(tape.metas[slot].span for slot in slots)
