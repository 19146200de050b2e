"""Chooses how a tape runs: by the plan that it has, by a new one, or in PyTorch."""

from collections.abc import Callable, Sequence

from anfora._native import Error
from anfora.torch._run.cache import Cache
from anfora.torch._run.interpreter import Interpreter
from anfora.torch._run.plan import Plan, Unplannable
from anfora.torch._run.segment import Conflict, Run, Values
from anfora.torch._tape.call import Kind
from anfora.torch._tape.tape import Tape

_MAX_VARIANTS = 8


class Runner:
    """For one tape and one set of results. Its plans differ in the numbers that they take for fixed."""

    def __init__(self, tape: Tape, live: Sequence[int], is_pure: bool = False) -> None:
        self.tape, self.live, self._is_pure = tape, live, is_pure
        self._plans: list[Plan] = []
        self._sightings = 0
        # Why it cannot be compiled.
        self._fault: tuple[str, str] | None = None

    def plan(self, cache: Cache, run: Run, is_required: bool = False) -> Plan | None:
        """None if PyTorch is to run it."""
        plan = next((plan for plan in self._plans if plan.fits(run.numbers)), None)
        if plan is None and not self._fault:
            self._sightings += 1
            varying = self._varying(cache, run.numbers)
            if not (is_required or cache.may_compile(self._sightings)):
                cache.last_unpaid = cache.calls
                cache.note_slow(self._origin(), "a step whose operators or sizes keep changing")
                return None
            self._sightings = 0
            if plan := self._compile(cache, run, varying):
                self._plans[:] = [plan, *self._plans[: _MAX_VARIANTS - 1]]
        if plan:
            cache.note_use(plan, self._plans)
        elif self._fault:
            cache.note_slow(*self._fault)
        return plan

    def run(
        self, cache: Cache, values: Values, run: Run, before: Callable[[], None] = lambda: None
    ) -> Plan | None:
        """Gives the plan that has run, if one has."""
        plan = self.plan(cache, run)
        if not self._is_pure:
            cache.progress.stop()
        before()
        if plan:
            try:
                plan.run(values, run)
                return plan
            except Conflict:
                write = next(
                    (call for slot, call in self.tape.writes.items() if slot in self.tape.borrowed), None
                )
                origin = write.origin if write else self._origin()
                cache.note_slow(origin, "a step that writes to a tensor which shares memory with another")
        Interpreter(cache, self.tape, run, self._is_pure).run(values, set(self.live))
        return None

    def _compile(self, cache: Cache, run: Run, varying: set[int]) -> Plan | None:
        # A mistake in the options is the user's to hear of.
        cache.check_options()
        cache.progress.start()
        try:
            plan = Plan(cache, self.tape, self.live, run, varying, self._is_pure)
        except Unplannable as why:
            self._fault = why.args
        except Error as why:
            if cache.memory_budget is not None or cache.strict:
                raise
            self._fault = self._origin(), f"a step that does not compile ({why})"
        else:
            if plan.segments:
                cache.count_capture()
            return plan
        return None

    def _origin(self) -> str:
        """Where the tape last parts from others."""
        calls = [call for call in self.tape.calls if call.kind is not Kind.BORROW]
        forks = [call.depth for call in self.tape.calls if call.parent and len(call.parent.following) > 1]
        return next((call for call in calls if call.depth >= max(forks, default=0)), calls[-1]).origin

    def _varying(self, cache: Cache, numbers: Sequence[float]) -> set[int]:
        """The positions of the numbers that have been seen to change."""
        positions = set()
        for call in self.tape.calls:
            for offset, first in enumerate(call.numbers):
                if repr(numbers[call.first_number + offset]) != repr(first):
                    call.varies = {offset, *(call.varies or ())}
                    cache.changed_sites.add(call.site)
                    cache.varying_sites.update([call.site] if isinstance(first, float) else [])
                is_known = isinstance(first, float) and call.site in cache.varying_sites
                if is_known or offset in (call.varies or ()) or call.rule.operator.always_varies:
                    positions.add(call.first_number + offset)
        return positions
