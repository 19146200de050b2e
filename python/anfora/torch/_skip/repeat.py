"""Tells, with as little Python as can be, that a call's arguments are like the last call's."""

from typing import Any

import torch
from torch import Tensor

from anfora.torch._record.leap import guards_on
from anfora.torch._run.program import Bindings
from anfora.torch._skip.invocation import Invocation
from anfora.torch._skip.shortcut import Shortcut


class Repeat:
    """A step's kernels empty the caches, so describing its arguments costs a tenth of a small one."""

    def __init__(self, call: Invocation, shortcut: Shortcut, bindings: Bindings) -> None:
        self.shortcut, self.bindings = shortcut, bindings
        values = *call.args, *call.kwargs.values()
        self._form = len(call.args), torch._C._len_torch_function_stack(), *call.kwargs
        self._others = [(at, x) for at, x in enumerate(values) if not isinstance(x, Tensor)]
        self._positions = [at for at, x in enumerate(values) if isinstance(x, Tensor)]
        self._guards = guards_on(call.tensors)

    @staticmethod
    def serves(call: Invocation) -> bool:
        """Only tensors with no history, and values that are not looked into."""
        others = [x for x in (*call.args, *call.kwargs.values()) if not isinstance(x, Tensor)]
        kept = set(map(id, call.flat.kept))
        is_flat = all(x is None or type(x) in (bool, int, float, str) or id(x) in kept for x in others)
        return is_flat and bool(call.tensors) and not any(x.requires_grad for x in call.tensors)

    def tensors_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor] | None:
        if (len(args), torch._C._len_torch_function_stack(), *kwargs) != self._form:
            return None
        values = (*args, *kwargs.values()) if kwargs else args
        for at, value in self._others:
            if values[at] is not value:
                return None
        tensors = list(map(values.__getitem__, self._positions))
        if (
            not self._guards.check(*tensors)
            or any(map(vars, tensors))
            or len(set(map(id, tensors))) < len(tensors)
        ):
            return None
        return self.shortcut.tensors_for(tensors)
