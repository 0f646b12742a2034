import pytest

import latentia as lt
from latentia.backends.cpu.hmm import lanes
from latentia.inference.hmm import tiles


@pytest.fixture(params=["default tiles", "tiny tiles"])
def any_tiles(request, monkeypatch):
    """Run a test twice. The second run splits even short data into tiles and lanes."""
    if request.param == "tiny tiles":
        monkeypatch.setattr(
            tiles,
            "TILE_LIMITS",
            tiles.TileLimits(
                target_cell_count=1,
                min_row_count=64,
                halo=2,
                min_parallel_row_count=2,
                max_short_cell_count=0,
                max_whole_cell_count=0,
            ),
        )
        monkeypatch.setattr(lanes, "MIN_LINKED_STEP_COUNT", 1)
        monkeypatch.setattr(lanes, "MAX_LINKED_STATE_COUNT", 3)


@pytest.fixture(autouse=True)
def restore_thread_count():
    yield
    lt.set_threads(None)
