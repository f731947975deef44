"""Says which extra brings a library that a dataset cannot import."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def importing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'this dataset needs {error.name}: install Feedline with its "{extra}" extra',
            name=error.name,
        ) from error
