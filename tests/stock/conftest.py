import pytest

from feedline.system import imitations


@pytest.fixture(autouse=True)
def no_shortcut_was_given_up():
    """A shortcut that is wrong turns itself off, and would pass every comparison after that."""
    yield
    failed = set(imitations.failed)
    imitations.failed.clear()
    assert not failed
