"""Reads from a function's code where it does set-up on first use.

That is a branch which assigns something lasting that the function has tested. Lasting is an
attribute of `self`, a global, a closure's variable, or an item of one of those:

    if self.split is None:
        self.split = np.random.permutation(100)

A branch that edits the sample, as in `if "mask" in sample: sample["mask"] = ...`, is none.
"""

from __future__ import annotations

import dis
import functools
import itertools
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from feedline.system import bytecode
from feedline.system.objects import LOADING_METHODS, instructions

_RANDOM_WORD = re.compile(
    "rand|rng|seed|generator|shuffle|permut|choice|^sample$|normal_?$|uniform|integers|pcg|philox",
    re.IGNORECASE,
)

#: Gives the functions that go by a name.
Lookup = Callable[[str], Iterable[types.FunctionType]]
#: An instruction: its function, and its number there.
_Place = tuple[types.CodeType, int]


class Block(NamedTuple):
    """Lines of a function that run on first use."""

    lines: frozenset[int]
    #: What it tests and then assigns. Empty for the body of a function with a cache.
    name: str
    #: Every name in the block and in the functions that it calls.
    names: frozenset[str]
    #: Whether it runs only while that is None, missing or empty, and not for each key or epoch.
    runs_once: bool
    #: Whether it seeds a generator, and whether it gives a seed for a new `RandomState`.
    sets_seed: bool
    passes_seed: bool

    @property
    def looks_random(self) -> bool:
        return any(map(_RANDOM_WORD.search, self.names))


class _Step(NamedTuple):
    """An instruction, with the lasting name that it reads or stores."""

    instruction: dis.Instruction
    line: int
    reads: str | None
    stores: str | None


@functools.lru_cache(maxsize=4096)
def _steps(code: types.CodeType) -> list[_Step]:
    starts, line, steps = dict(dis.findlinestarts(code)), code.co_firstlineno, []
    for at, one in enumerate(instructions(code)):
        line = starts.get(one.offset) or line
        steps.append(_Step(one, line, bytecode.name_read(code, at), bytecode.name_stored(code, at)))
    return steps


def _callees(places: Iterable[_Place], lookup: Lookup, depth: int) -> set[types.CodeType]:
    """The functions that these instructions name, and those that they name in turn."""
    found: set[types.CodeType] = set()
    for _ in range(depth):
        new: set[types.CodeType] = set()
        for code, at in places:
            if type(value := instructions(code)[at].argval) is types.CodeType:
                new.add(value)
            elif type(value) is str and (named := lookup(value)):
                on_self = bytecode.is_attribute_of_first_argument(code, at)
                new.update(one.__code__ for one in named if "." in one.__qualname__ or not on_self)
        places, found = _places_in(new - found), found | new
    return found


def _places_in(codes: Iterable[types.CodeType]) -> list[_Place]:
    return [(code, at) for code in codes for at in range(len(instructions(code)))]


def _branch_around(code: types.CodeType, read: int, store: int) -> tuple[list[_Step], bool]:
    """The steps that a test decides on, given where its name is read and where it is stored.

    Also whether the test falls through to them, and does not jump there.
    """
    steps = _steps(code)
    jumps = [
        (number, step.instruction.argval)
        for number, step in enumerate(steps[read:store], read)
        if bytecode.is_conditional_jump(step.instruction)
    ]
    for number, target in jumps:
        if target > steps[store].instruction.offset:
            branch = [step for step in steps[number + 1 :] if step.instruction.offset < target]
            return branch, number == jumps[0][0]
    if not jumps:
        return [], False
    # It is an `else`, or what follows an early return.
    first = max(target for _, target in jumps)
    branch = [step for step in steps if step.instruction.offset >= first]
    if (before := steps[-len(branch) - 1].instruction).opname == "JUMP_FORWARD":
        return [step for step in branch if step.instruction.offset < before.argval], False
    if code.co_name in LOADING_METHODS or "SUBSCR" in steps[store].instruction.opname:
        # What follows the assignment there is the usual work on a sample.
        branch = [step for step in branch if step.line <= steps[store].line]
    return branch, False


def first_use_blocks(code: types.CodeType, lookup: Lookup) -> Iterator[Block]:
    steps = _steps(code)
    first_read: dict[str, int] = {}
    stored: set[str | None] = {None}
    for number, step in enumerate(steps):
        called = _callees([(code, number)], lookup, depth=2) - {code} if step.reads else ()
        stores = {step.stores, *(inner.stores for one in called for inner in _steps(one))}
        for name in sorted(first_read.keys() & (stores - stored)):
            if block := _guarded_block(code, name, first_read[name], number, lookup):
                yield block
        stored |= stores
        if step.reads:
            first_read.setdefault(step.reads, number)


def _guarded_block(
    code: types.CodeType, name: str, read: int, store: int, lookup: Lookup
) -> Block | None:
    steps = _steps(code)
    branch, falls_through = _branch_around(code, read, store)
    # What a `return` computes is the sample. A function's unwritten last one computes nothing.
    returns = {
        one.line
        for before, one in itertools.pairwise(branch)
        if one.instruction.opname == "RETURN_VALUE" and before.instruction.opname != "LOAD_CONST"
    }
    lines = {one.line for one in branch} - (returns - {steps[store].line})
    if lines != {steps[read].line}:
        lines.discard(steps[read].line)
    test = bytecode.test_of(code, read)
    is_when_blank = test.falls_through_if_blank == falls_through
    if not lines or (test.asks_for_absence and not is_when_blank):
        return None
    return _block(lines, name, code, lookup, runs_once=test.is_direct and is_when_blank)


def whole_function(code: types.CodeType, name: str, lookup: Lookup) -> Block:
    """The body of a cached function, or of the cached property that fills this name."""
    return _block({step.line for step in _steps(code)}, name, code, lookup, runs_once=bool(name))


def _block(
    lines: set[int], name: str, code: types.CodeType, lookup: Lookup, runs_once: bool
) -> Block:
    places = [(code, at) for at, step in enumerate(_steps(code)) if step.line in lines]
    places += _places_in(_callees(places, lookup, depth=4))
    values = (instructions(one)[at].argval for one, at in places)
    return Block(
        frozenset(lines),
        name,
        frozenset(value for value in values if type(value) is str),
        runs_once,
        any(_sets_seed(*place) for place in places),
        any(_passes_seed(*place) for place in places),
    )


def _sets_seed(code: types.CodeType, at: int) -> bool:
    """True of `random.seed` and `self.rng.seed(...)`, and not of the number `self.seed`."""
    before, one = instructions(code)[at - 1], instructions(code)[at]
    if one.argval == "seed" and one.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return before.argval == "random" or bytecode.loads_method(one)
    return one.argval in ("manual_seed", "setRNGSeed")


def _passes_seed(code: types.CodeType, at: int) -> bool:
    """`RandomState(0)` asks the system for entropy too, and so do libraries' `random_state=0`."""
    if instructions(code)[at].argval == "RandomState":
        return not bytecode.is_called_bare(code, at)
    return "random_state" in bytecode.keywords(code, at)
