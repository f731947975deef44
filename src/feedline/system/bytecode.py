"""Questions about a function's instructions, answered alike for every version of Python.

`at` is an instruction's number in `objects.instructions(code)`. A name is *lasting* if what it
holds outlives the call: a global, a closure's variable, or an attribute of one of those or of the
first argument.
"""

from __future__ import annotations

import dis
import sys
from types import CodeType
from typing import Any, NamedTuple

from feedline.system.objects import instructions

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_FILLING_METHODS = ("append", "extend", "update", "setdefault")
_OF_A_TARGET = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_ATTR", "STORE_ATTR", "COPY", "DUP_TOP")
_NOISE = ("EXTENDED_ARG", "NOT_TAKEN", "NOP", "PRECALL", "PUSH_NULL", "TO_BOOL")


def is_conditional_jump(one: dis.Instruction) -> bool:
    return "JUMP" in one.opname and "_IF_" in one.opname


def ends_statement(code: CodeType, at: int) -> bool:
    before, one = instructions(code)[at - 1], instructions(code)[at]
    is_walrus = before.opname in ("COPY", "DUP_TOP")
    return one.opname.startswith(("STORE_", "POP_TOP", "RETURN")) and not is_walrus


def locals_in(one: dis.Instruction) -> tuple[set[str], set[str]]:
    """The local variables that it stores, and those that it loads. Some do two things at once."""
    if "_FAST" not in one.opname:
        return set(), set()
    names = one.argval if type(one.argval) is tuple else (one.argval,)
    count = one.opname.count("STORE_FAST")
    return set(names[:count]), set(names[count:])


def loads_method(one: dis.Instruction) -> bool:
    is_flagged = sys.version_info >= (3, 12) and one.opname == "LOAD_ATTR" and (one.arg or 0) & 1
    return bool(is_flagged) or one.opname == "LOAD_METHOD"


def _following(code: CodeType, at: int) -> list[dis.Instruction]:
    return [one for one in instructions(code)[at + 1 : at + 32] if one.opname not in _NOISE]


def is_called_bare(code: CodeType, at: int) -> bool:
    """Whether what this instruction loads is called without arguments."""
    return any(one.opname.startswith("CALL") and not one.arg for one in _following(code, at)[:1])


def keywords(code: CodeType, at: int) -> tuple[Any, ...]:
    """The names of a call's keyword arguments, if this instruction loads them."""
    one = instructions(code)[at]
    value = code.co_consts[one.arg or 0] if one.opname in ("KW_NAMES", "LOAD_CONST") else None
    return value if type(value) is tuple else ()


def _lasting(code: CodeType, at: int, which: int = -1) -> str | None:
    """The last name in a lasting expression that ends here, or "" for the first argument.

    `which` chooses among the two variables that one instruction may load.
    """
    steps = instructions(code)
    one = steps[at]
    if one.opname == "EXTENDED_ARG":
        return _lasting(code, at - 1)
    if one.opname in _ATTRIBUTE_LOADS:
        return None if _lasting(code, at - 1) is None else str(one.argval)
    if one.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
        is_sample = one.argval in code.co_cellvars and one.argval not in code.co_varnames[:1]
        return None if is_sample and one.opname == "LOAD_DEREF" else str(one.argval)
    if one.opname.startswith("CALL"):  # `type(self)` and `vars(self)` are as good as `self`.
        before = [step.argval for step in steps[max(0, at - 5) : at] if step.opname not in _NOISE]
        return "" if before[-2:-1] in (["type"], ["vars"]) else None
    if "LOAD_FAST" not in one.opname:
        return None
    local = one.argval[which] if type(one.argval) is tuple else one.argval
    for earlier in range(at - 1, 0, -1):  # It may be an alias, as after `cache = self.cache`.
        if steps[earlier].opname == "STORE_FAST" and steps[earlier].argval == local:
            return _lasting(code, earlier - 1)
    return "" if local in code.co_varnames[: min(1, code.co_argcount)] else None


def is_attribute_of_first_argument(code: CodeType, at: int) -> bool:
    return instructions(code)[at].opname in _ATTRIBUTE_LOADS and _lasting(code, at - 1) == ""


def stores_in_first_argument(code: CodeType, name: str) -> bool:
    steps = enumerate(instructions(code))
    stores = (at for at, one in steps if one.opname == "STORE_ATTR" and one.argval == name)
    return any(_lasting(code, at - 1) == "" for at in stores)


def stores_none(code: CodeType, at: int) -> bool:
    """Whether the instruction is the end of `self.name = None`."""
    steps = instructions(code)
    if steps[at].opname != "STORE_ATTR":
        return False
    start = next((n for n in range(at - 1, -1, -1) if steps[n].opname not in _OF_A_TARGET), 0)
    return steps[start].opname == "LOAD_CONST" and steps[start].argval is None


def name_read(code: CodeType, at: int) -> str | None:
    """The lasting name that an instruction loads, or a string that may be given to `hasattr`."""
    one = instructions(code)[at]
    if one.opname == "LOAD_CONST":
        return one.argval if type(one.argval) is str else None
    is_named = one.opname in (*_ATTRIBUTE_LOADS, "LOAD_GLOBAL", "LOAD_DEREF")
    return _lasting(code, at) if is_named else None


def name_stored(code: CodeType, at: int) -> str | None:
    """The lasting name that an instruction assigns, or whose container it fills. `+=` is none."""
    steps = instructions(code)
    one = steps[at]
    if one.opname in ("STORE_GLOBAL", "STORE_DEREF"):
        return None if one.argval in code.co_cellvars else str(one.argval)
    if one.opname == "STORE_ATTR":
        return None if _lasting(code, at - 1) is None else str(one.argval)
    if one.opname in _ATTRIBUTE_LOADS and one.argval in _FILLING_METHODS:
        return _lasting(code, at - 1) or None
    if one.opname == "LOAD_GLOBAL" and one.argval == "setattr":
        name = next((step for step in _following(code, at)[1:2]), one)
        return name.argval if name.opname == "LOAD_CONST" else None
    if one.opname != "STORE_SUBSCR" or steps[at - 1].opname.startswith(("SWAP", "ROT_")):
        return None
    return _container(code, at) or None


def _container(code: CodeType, at: int) -> str | None:
    """The lasting name of what a subscript at this instruction is of, at any depth."""
    steps, depth = instructions(code), 0
    while depth < 1 and at:  # Back over the key.
        at -= 1
        depth += dis.stack_effect(steps[at].opcode, steps[at].arg, jump=False)
    if depth == 2:  # One instruction has loaded both.
        return _lasting(code, at, which=0)
    is_item = steps[at - 1].opname == "BINARY_SUBSCR" or steps[at - 1].argrepr == "[]"
    return _container(code, at - 1) if is_item else _lasting(code, at - 1)


class Test(NamedTuple):
    """A condition. *Blank* is None, missing, empty or false."""

    #: Whether it is about the name's value as a whole, and not about an item or a comparison.
    is_direct: bool
    #: Whether it is `is None`, `in` or `hasattr`, or the opposite of one.
    asks_for_absence: bool
    falls_through_if_blank: bool | None


def test_of(code: CodeType, at: int) -> Test:
    """The first condition after an instruction that loads a name."""
    following = _following(code, at)
    end = next((n for n, one in enumerate(following) if is_conditional_jump(one)), None)
    if end is None:
        return Test(False, False, None)
    *between, jump = (one.opname for one in following[: end + 1])
    callers = {one.argval for one in instructions(code)[max(0, at - 3) : at]}
    is_by_name = instructions(code)[at].opname == "LOAD_CONST" and callers & {"hasattr", "getattr"}
    is_direct = bool(is_by_name) or set(between) <= {"LOAD_CONST", "IS_OP"}
    if "NONE" in jump:
        return Test(is_direct, True, "NOT_NONE" in jump)
    last, falls_if_true = following[end - 1], "FALSE" in jump
    if between[-2:] == ["LOAD_CONST", "IS_OP"] and following[end - 2].argval is None:
        return Test(is_direct, True, falls_if_true != bool(last.arg))
    if between[-1:] == ["CONTAINS_OP"]:
        return Test(False, True, falls_if_true == bool(last.arg))
    if not is_direct or "IS_OP" in between or "COMPARE_OP" in between:
        return Test(False, False, None)
    return Test(True, "hasattr" in callers, not falls_if_true)
