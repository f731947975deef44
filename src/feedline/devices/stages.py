"""The last step of a batch before the loop gets it."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import torch

from feedline.devices.cuda import Cuda
from feedline.devices.moves import Move, find_device
from feedline.devices.prefetch import Prefetch
from feedline.fetch.recipe import Recipe
from feedline.options import Config, Options
from feedline.system import torch_private
from feedline.system.cuda_rules import beside_captures
from feedline.transport.arena import Arena


class Stage(Protocol):
    def prepare(self, recipe: Recipe) -> Recipe:
        """The recipe without any work that this stage takes over."""

    def start(self, batch: Any) -> Any:
        """Begin in the background, as a large batch arrives. Returns a ticket for `finish`."""

    def finish(self, ticket: Any) -> Any:
        """What the loop gets, for a ticket or for a batch that was never started."""

    def close(self) -> None: ...


class Pinning:
    """Copies into torch's pinned allocator, which knows when a non-blocking copy has ended."""

    def __init__(self) -> None:
        device = torch.get_device_module().current_device()
        self._thread = ThreadPoolExecutor(1, "feedline-pin", self._begin_thread, (device,))

    @staticmethod
    def _begin_thread(device: int) -> None:
        torch.set_num_threads(1)  # Or each copy would take every core.
        torch.get_device_module().set_device(device)

    def prepare(self, recipe: Recipe) -> Recipe:
        return recipe

    def start(self, batch: Any) -> Any:
        return self._thread.submit(self._pin, batch)

    def finish(self, ticket: Any) -> Any:
        return ticket.result() if type(ticket) is Future else self._pin(ticket)

    @staticmethod
    def _pin(batch: Any) -> Any:
        with beside_captures():
            return torch_private.pin(batch)

    def close(self) -> None:
        # A ticket may yet be delivered, and a collection may call this on the thread itself.
        self._thread.shutdown(wait=False)


def check_device(options: Options) -> None:
    """Refuse a device that is absent, when the loader is built."""
    kept = options.keep_on_cpu
    if isinstance(kept, (str, bytes)) or not isinstance(kept, Collection):
        raise TypeError(f"keep_on_cpu takes a list of keys or positions, such as [{kept!r}]")
    if any(type(name) not in (str, int) for name in kept):
        raise TypeError(f"keep_on_cpu takes strings and ints, not {kept!r}")
    if options.device is not None:
        find_device(options.device)


def stage_for(config: Config, arena: Arena) -> Stage | None:
    options = config.options
    if options.device is not None:
        device = find_device(options.device)
        if device.type == "cuda":
            return Prefetch(Cuda(device), options.keep_on_cpu, arena)
        return Move(device, options.keep_on_cpu)
    if not config.pin_memory:
        return None
    if config.pin_memory_device:
        warnings.warn("pin_memory_device is ignored: the current accelerator is used", stacklevel=2)
    if not torch.accelerator.is_available() or torch.backends.mps.is_available():
        warnings.warn(
            "'pin_memory' argument is set as true but no accelerator is found that supports it, "
            "so batches are not pinned",
            stacklevel=2,
        )
        return None
    return Pinning()
