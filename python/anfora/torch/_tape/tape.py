"""What follows from a sequence of calls: which tensors share memory, and autograd's graph."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from anfora.torch._tape.call import Borrowed, Call, Custom, Grad, Kind, Name
from anfora.torch._tape.meta import Meta
from anfora.torch._tape.rules import Made


@dataclass(eq=False)
class Node:
    """A tensor that requires a gradient, between two writes to it."""

    call: Call
    slot: int
    sources: list["Node"] = field(default_factory=list)
    is_view: bool = False
    # Whether eager PyTorch would keep tensors for it, and whether a backward pass has let them go.
    saves: bool = False
    is_freed: bool = False

    @property
    def name(self) -> Name:
        return self.call, self.slot

    @property
    def order(self) -> tuple[int, int]:
        """Each node comes after its sources."""
        return self.call.depth, self.slot

    @property
    def is_leaf(self) -> bool:
        return self.call.kind is Kind.WATCH or (self.call.kind is Kind.BORROW and self.call.detail.is_leaf)

    @property
    def is_outer(self) -> bool:
        """Whether its history is in PyTorch's own graph."""
        return self.call.kind is Kind.BORROW and not self.call.detail.is_leaf


def history(nodes: Iterable[Node], follows: Callable[[Node], bool] = lambda _: True) -> list[Node]:
    """These nodes and those that they come from, each after its sources."""
    found, pending = set[Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.sources if follows(node) else ()
    return sorted(found, key=lambda node: node.order)


def leading_to(ends: Iterable[Node], nodes: list[Node]) -> set[Node]:
    """Those of a history from which a gradient reaches one of `ends`."""
    found = set(ends)
    for node in nodes:
        if not found.isdisjoint(node.sources):
            found.add(node)
    return found


class Tape:
    def __init__(self, calls: Iterable[Call] = ()) -> None:
        self.calls: list[Call] = []
        self.metas: dict[int, Meta] = {}
        self.makers: dict[int, Call] = {}
        self.borrowed: list[int] = []
        # For each slot, the one that owns its memory, and the one whose place in the graph it shares.
        self.storages: dict[int, int] = {}
        self.roots: dict[int, int] = {}
        # What each view is a view of.
        self.bases: dict[int, int] = {}
        # The latest write to each storage, and the latest that PyTorch's version counter would not see.
        self.writes: dict[int, Call] = {}
        self.quiet_writes: dict[int, Call] = {}
        self.counted_writes: set[int] = set()
        # If only PyTorch can run the tape, the line at fault and what it does.
        self.fault: tuple[str, str] | None = None
        self.named: dict[Name, Node] = {}
        # For each part of a backward pass, the nodes that it goes through.
        self.covered: dict[Call, list[Node]] = {}
        self._nodes: dict[int, Node] = {}
        self._operand_nodes: dict[Call, list[Node | None]] = {}
        self._all_writes: dict[int, list[Call]] = {}
        self._uncounted: set[int] = set()
        self._conjugated: set[int] = set()
        for call in calls:
            self.add(call)

    def node(self, slot: int) -> Node | None:
        """None for a tensor that requires no gradient."""
        node = self._nodes.get(slot)
        if self.roots[slot] == slot:
            return node
        # After a write, a view follows from its base anew.
        write = self.writes.get(self.storages[slot])
        if write and write.depth > (node.call if node else self.makers[slot]).depth:
            base = self.node(self.bases[slot])
            return base and self._track(write, slot, [base], is_view=True)
        return node

    def _track(
        self, call: Call, slot: int, sources: list[Node], is_view: bool = False, saves: bool = False
    ) -> Node:
        node = self._nodes[slot] = self.named[call, slot] = Node(call, slot, sources, is_view, saves)
        return node

    def _define(
        self, call: Call, slot: int, meta: Meta, base: int | None = None, tracks: bool = False
    ) -> None:
        self.metas[slot], self.makers[slot] = meta, call
        self.storages[slot] = slot if base is None else self.storages[base]
        self.roots[slot] = self.roots[base] if base is not None and tracks else slot
        if base is not None:
            self.bases[slot] = base
            if base in self._uncounted:
                self._uncounted.add(slot)

    def add(self, call: Call) -> None:
        self.calls.append(call)
        match call.kind:
            case Kind.BORROW:
                self._borrow(call, call.detail)
            case Kind.OPERATOR:
                self._operate(call)
            case Kind.WATCH:
                self._define(call, call.results[0], self.metas[call.operands[0]], call.operands[0])
                self._track(call, call.results[0], [])
            case Kind.CUSTOM:
                self._apply_custom(call, call.detail)
            case Kind.GRAD:
                self._differentiate(call, call.detail)

    def _borrow(self, call: Call, borrowed: Borrowed) -> None:
        self._define(call, call.results[0], borrowed.meta)
        self.borrowed.append(call.results[0])
        if borrowed.requires_grad:
            self._track(call, call.results[0], [])

    def _operate(self, call: Call) -> None:
        rule, operator = call.rule, call.rule.operator
        tracks = call.grad and not operator.detaches
        nodes = [self.node(slot) for slot in call.operands[: operator.data_operands]] if tracks else []
        self._operand_nodes[call] = nodes
        sources, saves = [node for node in nodes if node], operator.saves(len(call.operands))
        for slot, (meta, made, operand) in zip(call.results, rule.outputs, strict=True):
            if made is Made.FRESH:
                self._define(call, slot, meta)
                if sources and meta.is_differentiable:
                    self._track(call, slot, sources, saves=saves)
            elif made is Made.VIEW:
                self._define(call, slot, meta, call.operands[operand], tracks)
                if tracks and (base := nodes[operand]):
                    self._track(call, slot, [base], is_view=True)
                if operator.has_own_version:
                    self._uncounted.add(slot)
                if rule.conjugates:
                    self._conjugated.add(self.storages[slot])
        for operand in rule.writes:
            slot = call.operands[operand]
            root, storage, is_declared = self.roots[slot], self.storages[slot], operator.writes
            if sources and is_declared and self.metas[slot].is_differentiable:
                self._track(call, root, [*sources, *filter(None, [self.node(root)])], saves=saves)
            self.writes[storage] = call
            self._all_writes.setdefault(storage, []).append(call)
            if is_declared and slot not in self._uncounted:
                self.counted_writes.add(storage)
            elif is_declared:
                self.quiet_writes[storage] = call
            if storage in self._conjugated:
                self.fault = call.origin, "this write to a complex tensor, after `conj`,"
            if not self._is_writable(slot):
                self.fault = call.origin, "a write through a view made by `expand`, `unfold` or `as_strided`"

    def _is_writable(self, slot: int) -> bool:
        while slot in self.bases:
            maker, base = self.makers[slot], self.bases[slot]
            if maker.kind is Kind.OPERATOR and maker.rule.operator.base_name in ("unfold", "as_strided"):
                return False
            if self.metas[slot].count > self.metas[base].count * (1 + self.metas[base].dtype.is_complex):
                return False
            slot = base
        return not self.metas[slot].overlaps

    def _apply_custom(self, call: Call, custom: Custom) -> None:
        values, inputs = call.operands[: len(call.results)], call.operands[len(call.results) :]
        self._operand_nodes[call] = nodes = list(map(self.node, inputs))
        for slot, value, is_tracked in zip(call.results, values, custom.is_differentiable, strict=True):
            self._define(call, slot, self.metas[value].densely())
            if is_tracked:
                self._track(call, slot, [node for node in nodes if node], saves=True)

    def inputs_of(self, custom: Call) -> list[Node | None]:
        """The nodes of a custom function's tensors."""
        return self._operand_nodes[custom]

    def operand_nodes(self, call: Call) -> Iterable[tuple[int, Node | None]]:
        """The slots through which gradients may leave a call, each with its node at the time."""
        if call.kind is Kind.GRAD:
            sources = (
                self.named[call, slot].sources for slot in call.results[:1] if (call, slot) in self.named
            )
            return [(node.slot, node) for nodes in sources for node in nodes]
        first = len(call.results) if call.kind is Kind.CUSTOM else 0
        return zip(call.operands[first:], self._operand_nodes.get(call, ()), strict=False)

    def _differentiate(self, call: Call, grad: Grad) -> None:
        outputs, variables = ([self.node_named(name) for name in names] for names in grad[:2])
        ends = set(variables)
        nodes = history(outputs, lambda node: not grad.is_partial or node not in ends)
        reaching = leading_to(variables, nodes)
        covered = self.covered[call] = [
            node
            for node in nodes
            if not reaching.isdisjoint(node.sources) and not (grad.is_partial and node in ends)
        ]
        for node in () if grad.retains_graph else covered:
            node.is_freed = node.saves
        sources = [own for seed in call.operands if (own := self.node(seed))] if call.grad else []
        for passed in covered if call.grad else ():
            sources += self._saved_by(passed.call) if passed.saves else ()
        for slot, variable in zip(call.results, variables, strict=True):
            self._define(call, slot, self.metas[variable.slot].densely())
            if sources:
                self._track(call, slot, list(dict.fromkeys(sources)), saves=True)

    def node_named(self, name: Name) -> Node:
        if name not in self.named:
            # A view that was written, which nothing on this tape has used since.
            base = self.bases[name[1]]
            earlier = [
                node for node in self.named.values() if node.slot == base and node.call.depth <= name[0].depth
            ]
            source = self.node_named((name[0], base)) if self.roots[base] != base else earlier[-1]
            self.named[name] = Node(*name, [source], is_view=True)
        return self.named[name]

    def _saved_by(self, call: Call) -> list[Node]:
        """What the gradients of a call depend on."""
        if call.kind is Kind.GRAD:
            return self.named[call, call.results[0]].sources
        is_bias = call.rule.is_bias if call.kind is Kind.OPERATOR else ()
        return [node for at, node in enumerate(self._operand_nodes[call]) if node and at not in is_bias]

    def spent(self, nodes: Iterable[Node]) -> set[Node]:
        """Those of these nodes and their history through which PyTorch would refuse a backward pass."""
        earlier = history(nodes)
        return leading_to((node for node in earlier if node.is_freed), earlier)

    def slots_read_by(self, call: Call) -> list[int]:
        named = call.detail.outputs + call.detail.variables if call.kind is Kind.GRAD else ()
        return [*call.operands, *(slot for _, slot in named)]

    def needed_for(self, slots: Iterable[int]) -> list[Call]:
        """The calls that these tensors' values come from, writes to their memory included."""
        found, pending = set[Call](), [(slot, len(self.calls) + self.calls[0].depth) for slot in slots]
        while pending:
            slot, depth = pending.pop()
            for call in (self.makers[slot], *self._all_writes.get(self.storages[slot], ())):
                if call.depth < depth and call not in found:
                    found.add(call)
                    pending += [(read, call.depth) for read in self.slots_read_by(call)]
        return sorted(found, key=lambda call: call.depth)

    def spoilt(self, nodes: Iterable[Node]) -> Call | None:
        """A write through `data` to what PyTorch saves for these nodes. Its backward pass would see it."""
        for node in nodes if self.quiet_writes else ():
            call = node.call
            is_own = call.kind is Kind.OPERATOR and call.rule.operator.saves_result
            for slot in (
                (*call.operands, *[node.slot] * is_own) if node.saves and call.kind is not Kind.CUSTOM else ()
            ):
                if (write := self.quiet_writes.get(self.storages[slot])) and write.depth > call.depth:
                    return write
        return None
