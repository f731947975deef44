import pytest

from feedline.doctor import budget, sweep


@pytest.fixture
def briefly(monkeypatch):
    """Experiments measure for a moment, however high the time limit is.

    With the limit of `support.AMPLE_S`, every one of them is run even on a very busy machine.
    """
    monkeypatch.setattr(budget.Budget, "share", lambda self, fraction: 0.5 * fraction)


@pytest.fixture
def own_setting_only(briefly, monkeypatch):
    monkeypatch.setattr(sweep, "settings_to_try", lambda evidence: [])
