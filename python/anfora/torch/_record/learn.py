"""Adds to the tree of calls an operator that has not been met at this place in it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anfora.torch._tape.call import Call, Exact, Kind
from anfora.torch._tape.rules import Made, Refusal, Rule
from anfora.torch._tape.tape import Tape

if TYPE_CHECKING:
    from anfora.torch._record.recorder import Recorder

# A number that the operator takes only as a constant has changed. Its parts may take it as an input.
IN_PARTS = Refusal("parts")


def learn(recorder: "Recorder", key: Any, numbers: list[Any]) -> Call | Refusal:
    operator, args, kwargs, grad, operands, *_ = key
    pending, may_part = recorder.pending, recorder.parts_changes and not numbers
    if may_part and (IN_PARTS, operator) in pending.at.memo:
        return IN_PARTS
    tape, site = pending.tape, (recorder.origin(), operator)
    floats = [at for at, number in enumerate(numbers) if isinstance(number, float)]
    fixed = [x for x in (*args, *dict(kwargs).values()) if type(x) is Exact and x.kind is float]
    is_changing = recorder.cache.note_floats(site, [*(numbers[at] for at in floats), *fixed])
    with recorder.outside():
        metas = [tape.metas[slot] for slot in operands]
        rule = recorder.rules.find(operator, args, kwargs, grad, metas, numbers)
    if isinstance(rule, Rule) and grad and _writes_a_leaf(tape, rule, operands):
        rule = Refusal("a write to a leaf that requires a gradient", is_suspect=True)
    if isinstance(rule, Refusal):
        pending.at.following[key] = rule
        return rule
    if may_part and fixed and rule.is_decomposed and (is_changing or recorder.is_in_parts):
        pending.at.memo[IN_PARTS, operator] = True
        return IN_PARTS
    call = pending.branch(key, Kind.OPERATOR)
    call.rule, call.grad, call.operands, call.origin, call.site = rule, grad, operands, site[0], site
    call.first_number, call.numbers = len(pending.run.numbers), tuple(numbers)
    call.results = tuple(operands[i] if made is Made.SAME else call.new_slot() for _, made, i in rule.outputs)
    call.storages = tuple(tape.storages[slot] for slot in operands)
    # A constant power is much the quicker, so that one waits until it is seen to change.
    if (recorder.expects_change or recorder.is_in_parts) and operator.base_name != "pow":
        call.varies = set(floats)
    return call


def _writes_a_leaf(tape: Tape, rule: Rule, operands: Sequence[int]) -> bool:
    if not rule.operator.writes or rule.operator.detaches:
        return False
    return any((node := tape.node(tape.roots[operands[at]])) and node.is_leaf for at in rule.writes)
