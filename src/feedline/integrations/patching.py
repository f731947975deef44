"""Changes to other people's modules, made when and if the program imports them."""

from __future__ import annotations

import functools
import inspect
import multiprocessing
import warnings
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import wrapt

#: Calls the original function with the caller's arguments, apart from those given by keyword.
Call = Callable[..., Any]


class Patch(NamedTuple):
    """A replacement for a function of a module or a class.

    It takes a `Call`, and then those of the original's arguments that it needs, under their names.
    So it still fits when a later version adds or reorders parameters.
    """

    owner: Any
    name: str
    replacement: Callable[..., Any]
    #: Whether to change the function object itself, which reaches those who have imported it.
    in_place: bool = False


def adapt_when_imported(
    name: str,
    patches: Callable[[ModuleType], Iterable[Patch]],
    concerns_us: Callable[[Any], bool] | None = None,
) -> None:
    """Make all of a module's patches, now or as it is imported. If one does not fit, make none.

    With `concerns_us`, a call goes straight to the original unless that is true of an argument.
    """

    def adapt(module: ModuleType) -> None:
        try:
            changes = [_prepare(patch, concerns_us) for patch in patches(module)]
        except (AttributeError, ImportError, TypeError) as error:
            warnings.warn(
                f"Feedline's adapter does not fit this version of {name} ({error}), so none of it "
                "is applied. A Feedline loader may lose its options, seed and epoch there. Use a "
                "version that Feedline's docs name, or upgrade Feedline.",
                stacklevel=1,
            )
            return
        for change in changes:
            change()

    wrapt.register_post_import_hook(adapt, name)


def require(kind: type, *names: str) -> None:
    """Raise unless each is an attribute of the class, or one that its methods use."""
    methods = (one for base in kind.__mro__ for one in vars(base).values() if callable(one))
    codes = [getattr(inspect.unwrap(method), "__code__", None) for method in methods]
    if missing := set(names).difference(dir(kind), *(code.co_names for code in codes if code)):
        raise AttributeError(f"{kind.__name__} has no attribute {min(missing)!r}")


def _prepare(patch: Patch, concerns_us: Callable[[Any], bool] | None) -> Callable[[], None]:
    """Check that the patch fits, and return the function that makes it."""
    stock = getattr(patch.owner, patch.name)
    if patch.in_place:
        target = inspect.unwrap(stock)
        if type(target) is not FunctionType or target.__closure__:
            raise TypeError(f"{patch.name} is not a plain function")
        stock = FunctionType(target.__code__, target.__globals__, None, target.__defaults__)
        stock.__kwdefaults__ = target.__kwdefaults__
    signature = inspect.signature(stock)
    _, *needed = inspect.signature(patch.replacement).parameters
    if missing := set(needed) - signature.parameters.keys():
        raise TypeError(f"{patch.name} has no parameter {min(missing)!r}")

    @functools.wraps(stock)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        if concerns_us and not any(map(concerns_us, (*arguments, *keywords.values()))):
            return stock(*arguments, **keywords)
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()

        def call(**changes: Any) -> Any:
            bound.arguments.update(changes)
            return stock(*bound.args, **bound.kwargs)

        return patch.replacement(call, *(bound.arguments[name] for name in needed))

    if patch.in_place:
        return lambda: _redirect(target, patched)
    return lambda: setattr(patch.owner, patch.name, patched)


def _redirect(function: Any, to: Callable[..., Any]) -> None:
    """Make the function call another. It keeps its name, its docstring and its signature."""

    def forward(*arguments: Any, _feedline_to: Callable[..., Any], **keywords: Any) -> Any:
        return _feedline_to(*arguments, **keywords)

    function.__code__, function.__kwdefaults__ = forward.__code__, {"_feedline_to": to}
    function.__defaults__, function.__wrapped__ = None, to


def inherited_settings() -> dict[str, Any]:
    """What `multiprocessing` pickles for each process that it spawns. It has no public hook."""
    settings: dict[str, Any] = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    return settings
