"""Bytecode in one form for every version of Python."""

import dis
import itertools
import re
import sys
from types import CodeType
from typing import Any, NamedTuple

# From 3.13 on, one instruction may stand for two of these, and each has several variants.
_LOCAL_ACCESS = re.compile(r"(?:LOAD|STORE)_FAST")
_SYNONYMS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_FROM_DICT_OR_GLOBALS": "LOAD_NAME"}


class Instruction(NamedTuple):
    opname: str
    opcode: int
    argval: Any
    line: int | None


def instructions_of(code: CodeType) -> list[Instruction]:
    lines = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    instructions = []
    for x in dis.get_instructions(code):
        names = _LOCAL_ACCESS.findall(x.opname) or [_SYNONYMS.get(x.opname, x.opname)]
        for name, value in zip(names, x.argval if len(names) > 1 else [x.argval], strict=True):
            if name != "EXTENDED_ARG":
                instructions.append(Instruction(name, x.opcode, value, lines.get(x.offset)))
    return instructions


def guarded_spans(code: CodeType) -> list[range]:
    """Offsets that include all those inside a `try` with an `except`."""
    bytecode: Any = dis.Bytecode(code)
    names = {x.offset: x.opname for x in bytecode}
    if sys.version_info < (3, 11):
        tries = [x for x in bytecode if x.opname == "SETUP_FINALLY"]
        return [range(x.offset, x.argval) for x in tries if names[x.argval] in ("DUP_TOP", "POP_TOP")]
    order = list(names.values())
    # A bare `except` drops the exception at once.
    has_clause = "CHECK_EXC_MATCH" in order or ("PUSH_EXC_INFO", "POP_TOP") in itertools.pairwise(order)
    return [range(entry.start, entry.end) for entry in bytecode.exception_entries] if has_clause else []
