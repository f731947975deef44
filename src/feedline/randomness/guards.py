"""Reads from a function's code where it does set-up on first use.

That is a branch which assigns something lasting that the function has tested. Lasting is an
attribute of `self`, a global, a closure's variable, or an item of one of those:

    if self.split is None:
        self.split = np.random.permutation(100)

A branch that edits the sample, as in `if "mask" in sample: sample["mask"] = ...`, is none.
"""

from __future__ import annotations

import dis
import enum
import functools
import re
import types
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from feedline.system import bytecode
from feedline.system.objects import LOADING_METHODS, instructions

_RANDOM_WORD = re.compile(
    "rand|rng|seed|generator|shuffle|permut|choice|^sample$|normal_?$|uniform|integers|pcg|philox"
    "|_split|split_",
    re.IGNORECASE,
)

#: Gives the functions that go by a name.
Lookup = Callable[[str], Iterable[types.FunctionType]]
#: An instruction: its function, and its number there.
_Place = tuple[types.CodeType, int]


class Runs(enum.Enum):
    """When a block runs."""

    #: While what it assigns is None, missing or empty.
    ONCE = enum.auto()
    #: For each key that a cache lacks.
    FOR_EACH_KEY = enum.auto()
    #: After any other test, as when the epoch has changed.
    NOW_AND_THEN = enum.auto()


class Block(NamedTuple):
    """Lines of a function that run on first use."""

    lines: frozenset[int]
    #: What it tests and then assigns. Empty for the body of a function with a cache.
    name: str
    #: Every name in the block and in the functions that it calls.
    names: frozenset[str]
    runs: Runs
    #: Whether it seeds a generator or loads a model's weights over random ones.
    sets_seed: bool
    #: Whether it gives a seed for a new `RandomState`.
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


class _Condition(NamedTuple):
    """The instructions that a conditional jump decides by."""

    span: range
    target: int


def _conditions(code: types.CodeType) -> Iterator[_Condition]:
    start = 0
    for at, one in enumerate(instructions(code)):
        if is_jump := bytecode.is_conditional_jump(one):
            yield _Condition(range(start, at + 1), one.argval)
        start = at + 1 if is_jump or bytecode.ends_statement(code, at) else start


@functools.lru_cache(maxsize=4096)
def _mentions(code: types.CodeType, name: str) -> list[int]:
    """Where the name is read, or a local variable that was computed from it."""
    mentions, derived, start = list[int](), set[str](), 0
    for at, step in enumerate(_steps(code)):
        stored, loaded = bytecode.locals_in(step.instruction)
        derived = derived | stored if mentions and mentions[-1] >= start else derived - stored
        if bytecode.ends_statement(code, at) or bytecode.is_conditional_jump(step.instruction):
            start = at
        mentions += [at] if step.reads == name or derived & loaded else []
    return mentions


def _test_before(code: types.CodeType, name: str, store: int) -> tuple[_Condition, int] | None:
    """The last condition about the name, and where that mentions it. An `except` is one too."""
    mentions = [at for at in _mentions(code, name) if at < store]
    for condition in reversed([one for one in _conditions(code) if one.span[-1] < store]):
        if inside := [at for at in mentions if at in condition.span]:
            return condition, inside[0]
        is_except = any("EXC_MATCH" in instructions(code)[at].opname for at in condition.span)
        if is_except and mentions and mentions[0] < condition.span.start:
            return condition, condition.span[-1]
    return None


def _branch(code: types.CodeType, condition: _Condition, store: int) -> range:
    """The instructions around the store that run only if the condition goes one way."""
    steps = instructions(code)
    number_at = {one.offset: at for at, one in enumerate(steps)}
    if (target := number_at[condition.target]) > store:
        return range(condition.span.stop, target)
    before = steps[target - 1 - (steps[target - 1].opname == "NOT_TAKEN")]
    if bytecode.is_conditional_jump(before) or before.opname == "JUMP_FORWARD":  # `or`, `else`.
        return range(target, number_at[before.argval])
    if not before.opname.startswith(("RETURN", "RAISE", "JUMP")):
        return range(0)
    # After an early return, the rest of a loading method is the usual work on a sample.
    return range(target, store + 1 if code.co_name in LOADING_METHODS else len(steps))


def _has_other_cause(code: types.CodeType, branch: range, own: _Condition) -> bool:
    """True of `if not reuse or self.angle is None`, where an argument can ask for the branch."""
    steps = instructions(code)
    entry = branch.start + (steps[branch.start].opname == "NOT_TAKEN")
    is_reached_by_jump = branch.start != own.span.stop
    return any(
        one.target == steps[entry].offset
        or (is_reached_by_jump and entry - 1 <= one.span.stop <= entry)
        for one in _conditions(code)
        if one != own and not any(_steps(code)[at].reads for at in one.span)
    )


def first_use_blocks(code: types.CodeType, lookup: Lookup) -> Iterator[Block]:
    read, stored = set[str | None](), set[str | None]([None])
    for at, step in enumerate(_steps(code)):
        called = _callees([(code, at)], lookup, depth=2) - {code} if step.reads else ()
        stores = {step.stores, *(inner.stores for one in called for inner in _steps(one))}
        for name in sorted(map(str, read & (stores - stored))):
            if block := _guarded_block(code, name, at, lookup):
                yield block
        stored |= stores
        read.add(step.reads)


def _guarded_block(code: types.CodeType, name: str, store: int, lookup: Lookup) -> Block | None:
    if (found := _test_before(code, name, store)) is None:
        return None
    (condition, mention), steps = found, _steps(code)
    branch, test = _branch(code, condition, store), bytecode.test_of(code, mention)
    if steps[mention].line == steps[store].line and store not in branch:  # `a if b else c`
        return _block({steps[store].line}, name, code, lookup, Runs.NOW_AND_THEN)
    is_when_blank = test.falls_through_if_blank == (branch.start == condition.span.stop)
    if store not in branch or (test.asks_for_absence and not is_when_blank):
        return None
    if _has_other_cause(code, branch, condition):
        return None
    runs = Runs.NOW_AND_THEN
    if test.is_direct and is_when_blank and steps[mention].reads == name:
        runs = Runs.ONCE
    elif test.asks_for_absence or "SUBSCR" in steps[store].instruction.opname:
        # What follows the store into a cache is the usual work on a sample.
        runs, branch = Runs.FOR_EACH_KEY, range(branch.start, store + 1)
    # What a `return` computes is the sample. A function's unwritten last one computes nothing.
    returns = {
        steps[at].line
        for at in branch
        if steps[at].instruction.opname == "RETURN_VALUE"
        and steps[at - 1].instruction.opname != "LOAD_CONST"
    }
    lines = {steps[at].line for at in branch} - returns - {steps[mention].line}
    return _block(lines | {steps[store].line}, name, code, lookup, runs)


def names_cleared(functions: Iterable[types.FunctionType], lookup: Lookup) -> set[str]:
    """The attributes that these functions or their callees set to None.

    A transform that does so for each sample, and then draws its parameters anew, is no set-up.
    """
    places = _places_in(function.__code__ for function in functions)
    return {
        instructions(code)[at].argval
        for code, at in places + _places_in(_callees(places, lookup, depth=4))
        if bytecode.stores_none(code, at)
    }


def whole_function(code: types.CodeType, name: str, lookup: Lookup) -> Block:
    """The body of a cached function, or of the cached property that fills this name."""
    runs = Runs.FOR_EACH_KEY if code.co_argcount > bool(name) else Runs.ONCE
    return _block({step.line for step in _steps(code)}, name, code, lookup, runs)


def _block(lines: set[int], name: str, code: types.CodeType, lookup: Lookup, runs: Runs) -> Block:
    places = [(code, at) for at, step in enumerate(_steps(code)) if step.line in lines]
    places += _places_in(_callees(places, lookup, depth=4))
    values = (instructions(one)[at].argval for one, at in places)
    return Block(
        frozenset(lines),
        name,
        frozenset(value for value in values if type(value) is str),
        runs,
        any(_sets_seed(*place) for place in places),
        any(_passes_seed(*place) for place in places),
    )


def _sets_seed(code: types.CodeType, at: int) -> bool:
    """True of `random.seed` and `self.rng.seed(...)`, and not of the number `self.seed`."""
    before, one = instructions(code)[at - 1], instructions(code)[at]
    if one.argval == "seed" and one.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return before.argval == "random" or bytecode.loads_method(one)
    return one.argval in ("manual_seed", "setRNGSeed", "load_state_dict", "from_pretrained")


def _passes_seed(code: types.CodeType, at: int) -> bool:
    """`RandomState(0)` asks the system for entropy too, and so do libraries' `random_state=0`."""
    if instructions(code)[at].argval == "RandomState":
        return not bytecode.is_called_bare(code, at)
    return "random_state" in bytecode.keywords(code, at)
