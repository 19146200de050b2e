"""Shows what a call was compiled to."""

import os
from collections.abc import Callable
from pathlib import Path

from anfora._native import Error, explain_recording
from anfora.torch._run.cache import Cache
from anfora.torch._run.plan import Plan
from anfora.torch._run.segment import Run, Values
from anfora.torch._tape.meta import as_words, bytes_of


class Explanation(str):
    """What runs in PyTorch, and each program's optimised graph and kernels, as text."""

    _page: Callable[[], str]

    def html(self) -> str:
        """The page of `anfora explain`, for the largest program. It times each kernel, on copies."""
        return self._page()

    def write(self, path: str | os.PathLike[str]) -> None:
        """Writes that page."""
        Path(path).write_text(self.html(), encoding="utf-8")

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def explanation(cache: Cache, plans: list[tuple[Plan, Values, Run]], unskipped: str) -> Explanation:
    segments = [(segment, values, run) for plan, values, run in plans for segment in plan.segments]
    parts = [f"// In PyTorch: {what}, at {origin}" for origin, what in cache.slow]
    parts += [f"// In PyTorch: {what}" for what in cache.declined]
    parts += [f"// Python runs at every call, as {unskipped}"] * bool(unskipped)
    for program in (program for segment, *_ in segments for program in segment.programs):
        module, kernels = program.native.explain(())
        parts.append(f"// The optimised graph\n{module}\n// Its kernels\n{kernels}")

    def page() -> str:
        if not segments:
            raise Error("no part of the call is compiled")
        segment, values, run = max(segments, key=lambda entry: len(entry[0].tape.calls))
        metas = [segment.tape.metas[slot] for slot in segment.slots]
        tensors = [
            values[slot] if slot in values else meta.empty().zero_()
            for slot, meta in zip(segment.slots, metas, strict=True)
        ]
        orders = [meta.order for meta in metas]
        for at, words, order in segment.packed:
            tensors[at], orders[at] = as_words(tensors[at], words, order), words.order
        copies = list(map(bytes_of, tensors, orders))
        numbers, is_training = [run.numbers[at] for at in segment.taken], bool(segment.tape.covered)
        return explain_recording(
            segment.model, cache.device(segment.device), is_training, numbers, (), copies
        )

    text = Explanation("\n".join(parts))
    text._page = page
    return text
