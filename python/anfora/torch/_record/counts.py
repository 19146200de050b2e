"""Sizes from data. A real call reads them, and a dry run makes each a symbol that the program defines."""

from typing import Any

import torch
from torch import Tensor

from anfora.torch._record import values
from anfora.torch._record.origin import Unrecordable
from anfora.torch._record.recorder import Recorder
from anfora.torch._tape.meta import hint
from anfora.torch._tape.operators import LENGTH
from anfora.torch._tape.readings import Count
from anfora.torch._tape.rules import Refusal

# A saved step cannot be given more room later.
_EXPORT_MARGIN = 4


def total_of(recorder: Recorder, terms: Tensor) -> Any:
    """The sum of booleans or of integers, as a size. It needs the recording active."""
    origin, counted, sizes = recorder.origin(), recorder.cache.counted, recorder.sizes
    rows, elements = hint(terms.shape[0]) if terms.ndim else 1, terms.numel()
    if sizes is None:
        # A count that was worked out on the side must be the program's too.
        if not (peek := values.peek_at(recorder, terms)).is_exact or not peek.is_cheap:
            recorder.flush()
        count = Count(values.read(recorder, terms.sum(), is_count=True), rows, elements)
        counted.note(recorder.readings, origin, count)
        return count.value

    own, known = recorder.readings.counts[origin], counted.latest.counts[origin] if counted.latest else []
    own.append(known[len(own)] if len(own) < len(known) else Count(1, 0, 2))
    size = sizes.length(own[-1].like(rows, hint(elements)))
    bound = counted.bound(origin, elements, *[_EXPORT_MARGIN] * recorder.is_export)
    if terms.dtype is torch.bool:
        bound = elements if recorder.is_export else torch.sym_min(bound, elements)
    if type(refusal := recorder.operate(LENGTH, [[terms.sum(), size, bound]], {}, [None])) is Refusal:
        raise Unrecordable(origin, refusal.what)
    return size
