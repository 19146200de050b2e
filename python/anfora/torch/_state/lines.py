"""What each line of a function could reach, read from its bytecode."""

import dis
import functools
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType

from anfora.torch._bytecode import Instruction, instructions_of

# The name that these are given has come up already.
_ACCESSORS = ("__getattr__", "__getattribute__", "__setattr__", "__delattr__")
# These give attributes that have not been named.
_WHOLESALE = (
    "__dict__",
    "__getattribute__",
    "__globals__",
    "__subclasses__",
    "__reduce_ex__",
    "__getstate__",
)

# A name, and the attributes that are taken straight from it.
Path = tuple[str, ...]


@dataclass
class Line:
    names: set[str] = field(default_factory=set)
    # The words in its strings, which may be keys of an object's dictionary or fields of a format.
    texts: set[str] = field(default_factory=set)
    globals: set[Path] = field(default_factory=set)
    # Each starts with a module's name.
    imports: set[Path] = field(default_factory=set)
    # The local variables of which it could reach any attribute.
    opened: list[str] = field(default_factory=list)
    # Whether it could do so for an object that is not known before it runs.
    is_blind: bool = False


def _attributes(before: Instruction, following: Sequence[Instruction]) -> Path:
    is_asked = before.opname == "LOAD_GLOBAL" and before.argval in ("getattr", "hasattr")
    if (
        is_asked
        and following
        and following[0].opname == "LOAD_CONST"
        and isinstance(following[0].argval, str)
    ):
        return (following[0].argval,)
    return tuple(x.argval for x in itertools.takewhile(lambda x: x.opname == "LOAD_ATTR", following))


@functools.lru_cache(maxsize=8192)
def lines_of(code: CodeType, filename: str) -> dict[int | None, Line]:
    """Equal code may come from another file, and so that is part of the key."""
    lines: dict[int | None, Line] = defaultdict(Line)
    instructions = instructions_of(code)
    stored = {(x.line, x.argval) for x in instructions if x.opname in ("STORE_FAST", "STORE_DEREF")}
    # The local variables that hold modules.
    modules: dict[str, str] = {}
    module = ""
    for at, instruction in enumerate(instructions):
        line, name, value = lines[instruction.line], instruction.opname, instruction.argval
        following = instructions[at + 1 : at + 8]
        if name == "IMPORT_NAME":
            module = "." * instructions[at - 2].argval + value
            if following[0].opname == "STORE_FAST":
                modules[following[0].argval] = value.split(".")[0]
            elif instructions[at - 1].argval is None:
                line.imports.add((value.split(".")[0],))
        elif name == "IMPORT_FROM":
            line.imports.add((module, value))
            line.names.add(value)
        elif name == "LOAD_FAST":
            if value in modules:
                line.imports.add((modules[value], *_attributes(instructions[at - 1], following)))
        elif name == "MATCH_CLASS":
            # The class has the names of the attributes that are matched by position.
            line.is_blind |= value > 0
        elif name.endswith(("_GLOBAL", "_NAME")):
            line.globals.add(
                path := (
                    value,
                    *_attributes(instructions[at - 1], following if name.startswith("LOAD") else ()),
                )
            )
            # Installed libraries use these only to see what has been imported, or met before.
            is_opaque = path[:2] == ("sys", "modules") or path[0] == "id"
            line.is_blind |= is_opaque and not filename.startswith((sys.prefix, sys.base_prefix))
        elif instruction.opcode in dis.hasname:
            line.names.add(value)
            if value in _WHOLESALE and code.co_name not in _ACCESSORS:
                owner = instructions[at - 1]
                is_local = owner.opname in ("LOAD_FAST", "LOAD_DEREF")
                if (
                    is_local
                    and (instruction.line, owner.argval) not in stored
                    and value not in _WHOLESALE[2:4]
                ):
                    line.opened.append(owner.argval)
                else:
                    line.is_blind = True
        elif instruction.opcode in dis.hasconst:
            for text in value if isinstance(value, tuple | frozenset) else [value]:
                line.texts.update(re.findall(r"\w+", text) if isinstance(text, str) else ())
                # `copy` asks for it by `getattr`.
                line.opened += code.co_varnames[:1] if text == "__reduce_ex__" else ()
    return dict(lines)
