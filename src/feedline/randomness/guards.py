"""Reads from a function's code where it does set-up on first use.

That is a branch which assigns an attribute, a global or an item that the function has tested:

    if self.split is None:
        self.split = np.random.permutation(100)
"""

from __future__ import annotations

import dis
import functools
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from feedline.system.objects import instructions, names_in

_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF")
_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CONST")
_FILLING_METHODS = ("append", "extend", "update", "setdefault", "setattr")
_RANDOM_WORD = re.compile(
    "rand|rng|seed|generator|shuffle|permut|choice|^sample$|normal_?$|uniform|integers|pcg|philox",
    re.IGNORECASE,
)

#: Gives the code of the functions that go by a name.
Lookup = Callable[[str], Iterable[types.CodeType]]


class Block(NamedTuple):
    """Lines of a function that run on first use."""

    lines: frozenset[int]
    #: What it tests and then assigns. Empty for the body of a function with a cache.
    name: str
    #: Every name in the block and in the functions that it calls.
    names: frozenset[str]

    @property
    def looks_random(self) -> bool:
        return any(map(_RANDOM_WORD.search, self.names))


class _Step(NamedTuple):
    instruction: dis.Instruction
    line: int
    reads: str | None
    stores: frozenset[str]


@functools.lru_cache(maxsize=4096)
def _steps(code: types.CodeType) -> list[_Step]:
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    steps: list[_Step] = []
    for one in instructions(code):
        line = starts.get(one.offset) or line
        name = one.argval if one.opname in _READS and isinstance(one.argval, str) else None
        stores = {one.argval} if one.opname in _STORES else set()
        if one.opname == "STORE_SUBSCR" or name in _FILLING_METHODS:
            stores = {step.reads for step in steps[-8:] if step.line == line and step.reads}
        steps.append(_Step(one, line, name, frozenset(stores)))
    return steps


def _callees(names: Iterable[str], lookup: Lookup) -> set[types.CodeType]:
    """The functions of these names, and those that they name in turn."""
    direct = {code for name in names for code in lookup(name)}
    return direct | {inner for code in direct for name in names_in(code) for inner in lookup(name)}


def _branch_around(steps: list[_Step], read: int, store: int) -> list[_Step]:
    """The steps that the test of a name decides on, given where it is read and stored."""
    at = steps[store].instruction.offset
    jumps = [
        (number, step.instruction.argval)
        for number, step in enumerate(steps[read:store], read)
        if "JUMP" in step.instruction.opname and "_IF_" in step.instruction.opname
    ]
    for number, target in jumps:
        if target > at:
            return [step for step in steps[number + 1 :] if step.instruction.offset < target]
    if not jumps:
        return []
    # An early return, or an `else`. What follows the assignment is the usual work on a sample.
    first, last = max(target for _, target in jumps), steps[store].line
    return [step for step in steps if step.instruction.offset >= first and step.line <= last]


def first_use_blocks(code: types.CodeType, lookup: Lookup) -> Iterator[Block]:
    steps = _steps(code)
    first_read: dict[str, int] = {}
    stored: set[str] = set()
    for number, step in enumerate(steps):
        called = _callees([step.reads], lookup) - {code} if step.reads else ()
        stores = step.stores.union(*(inner.stores for one in called for inner in _steps(one)))
        for name in sorted((stores - stored) & first_read.keys()):
            branch = _branch_around(steps, first_read[name], number)
            returns = {one.line for one in branch if "RETURN_VALUE" in one.instruction.opname}
            lines = {one.line for one in branch} - (returns - {step.line})
            if lines and lines != {steps[first_read[name]].line}:
                lines.discard(steps[first_read[name]].line)
            if lines:
                yield _block(lines, name, code, lookup)
        stored |= stores
        if step.reads:
            first_read.setdefault(step.reads, number)


def whole_function(code: types.CodeType, lookup: Lookup) -> Block:
    return _block({step.line for step in _steps(code)}, "", code, lookup)


def _block(lines: set[int], name: str, code: types.CodeType, lookup: Lookup) -> Block:
    inside = [step for step in _steps(code) if step.line in lines]
    names = {step.reads for step in inside if step.reads}
    nested = [s.instruction.argval for s in inside if type(s.instruction.argval) is types.CodeType]
    called = map(names_in, [*nested, *_callees(names, lookup)])
    return Block(frozenset(lines), name, frozenset(names).union(*called))
