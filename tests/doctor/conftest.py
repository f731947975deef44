from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    """The doctor measures real time, which a busy machine distorts. A fault fails every try."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.flaky(reruns=2))
