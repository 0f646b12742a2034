import pytest

from latentia.estimation.posterior import target


@pytest.fixture
def hamiltonian_at_any_size(monkeypatch):
    monkeypatch.setattr(target, "MAX_SMALL_SIZE", 0)
