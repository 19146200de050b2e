"""The back end of `torch.compile(model, backend="anfora")`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from anfora._native import Error
from anfora.torch._compiled import Compiled


def backend(graph: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs as any other function. Its one option is `strict`."""
    options = dict(settings.pop("options", None) or {})
    strict = options.pop("strict", False)
    if options or any(settings.values()):
        raise Error(f"the anfora back end has only the option `strict`, but is given {options or settings}")
    for node in graph.graph.nodes:
        if node.target is torch.ops.higher_order.tag_activation_checkpoint:
            node.target, node.kwargs = _call, {}
    graph.recompile()
    examples = [node.meta.get("example_value") for node in graph.graph.nodes if node.op == "placeholder"]
    tensors = {at: x for at, x in enumerate(examples) if isinstance(x, Tensor)}
    places = {str(size): (at, axis) for at, x in tensors.items() for axis, size in enumerate(x.shape)}
    # An integer that only repeats a tensor's size is taken from that tensor, so that it can be a symbol.
    sizes = {
        at: places[str(x)]
        for at, x in enumerate(examples)
        if isinstance(x, torch.SymInt) and str(x) in places
    }
    forward = graph.forward

    def with_sizes(*args: Any) -> Any:
        return forward(
            *(args[sizes[at][0]].shape[sizes[at][1]] if at in sizes else x for at, x in enumerate(args))
        )

    compiled = Compiled(with_sizes, strict=strict)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(*args: Any) -> Any:
        return compiled(*(None if at in sizes else x for at, x in enumerate(args)))

    return run  # type: ignore[no-any-return]


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)
