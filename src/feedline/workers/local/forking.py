"""The start method "fork": each worker is a copy of the trainer as the pool began."""

from __future__ import annotations

import functools
import socket
from collections.abc import Callable
from typing import Any

from feedline.fetch.recipe import Recipe
from feedline.workers.local import inherited_files, serve
from feedline.workers.local.child import Child, Link, start_process
from feedline.workers.local.template import Template, serve_forks


class Forker:
    """Starts one pool's workers by forking the trainer, or a frozen copy of it.

    `successor` makes what starts them instead, given the words for how a fork has failed.
    """

    shares_queue, source = True, None

    def __init__(
        self, context: Any, recipe: Recipe, successor: Callable[[str], Any] | None
    ) -> None:
        self._context, self.successor = context, successor
        self._main: Any = functools.partial(_main, recipe, inherited_files.note_open_files())
        self._template: Template | None = None

    def start_worker(self, queue: socket.socket | None) -> Child:
        if self._template is not None:
            return self._template.start_worker(queue)
        return Child(functools.partial(start_process, self._context, self._main), queue)

    def freeze(self) -> None:
        """Fork later workers from a copy of the trainer as it is now."""
        main = functools.partial(serve_forks, self._main)
        self._template = Template(Child(functools.partial(start_process, self._context, main)))

    def prepare_next(self, libraries: list[str]) -> None:
        """The next pool will fork the trainer as it is then, so nothing can be done ahead."""

    def dismiss(self) -> None:
        # The recipe may refer to the loader, which may keep this object.
        self._main = self.successor = None
        if self._template is not None:
            self._template.dismiss()

    def close(self) -> None:
        if self._template is not None:
            self._template.close()


def _main(recipe: Recipe, files: list[inherited_files.OpenFile], link: Link) -> None:
    inherited_files.reopen(files)
    serve.serve(link, lambda source: recipe, forked=True)
