"""The guards that PyTorch has put on symbolic sizes, in the text form, for the file to check."""

from typing import Any

from anfora.torch._tape.sizes import Sizes


def size_guards(sizes: Sizes) -> list[tuple[str, str]]:
    """Each in words, and as a size that must not be negative."""
    return [(words, _text(margin)) for words, margin in sizes.margins(sizes.guards_on_inputs)]


def _text(size: Any) -> str:
    """A size from the tape, in the text form."""
    if not isinstance(size, list):
        return str(size)
    function, a, b = size[0], _text(size[1]), _text(size[2])
    return f"sub({a}, mul(div({a}, {b}), {b}))" if function == "mod" else f"{function}({a}, {b})"
