"""Every operation gives a valid result or a clear error on invalid data and corrupted files."""

import json
from pathlib import Path

import numpy as np
import pytest
import saved_models

import latentia as lt

SAVED = Path(__file__).parent / "saved" / "1"
INVALID_CELLS = (np.nan, np.inf, -1.0, 0.0, 0.5, 1e12, -1e12, 1e300, 1e-300, "text", None)
INVALID_FIELDS = (None, -1, 0, 1e308, 10**12, "text", True, [], [[]], [1, [2]], {}, {"type": "HMM"})

pytestmark = pytest.mark.filterwarnings("ignore::latentia.FitWarning")


def load_saved(name, path=None):
    return lt.load(path or SAVED / f"{name}.json", saved_models.FUNCTIONS.get(name))


def assert_valid_estimate(result):
    """Assert that a state estimate has no NaN, and that probabilities sum to one."""
    if getattr(result, "probs", None) is not None:
        np.testing.assert_allclose(result.probs.sum(axis=-1), 1, atol=1e-9)
    else:
        assert not np.isnan(result.means).any()


def run_all_operations(model, data, fit=True):
    """Validate the result of each operation, and return the names of those that did not raise."""

    def check_log_likelihood():
        assert model.log_likelihood(data()) < np.inf

    def check_fit():
        result = lt.fit(model, data(), max_iter=3, tol=0)
        assert np.isfinite(result.log_likelihood) and (np.diff(result.history) > -1e-9 * abs(result.history[0])).all()
        assert all(np.isfinite(value).all() for value in result.model.get_parameters().values())

    def check_decode():
        assert np.isfinite(model.decode(data()).log_prob)

    operations = {
        "log_likelihood": check_log_likelihood,
        "filter": lambda: assert_valid_estimate(model.filter(data())),
        "smooth": lambda: assert_valid_estimate(model.smooth(data())),
        "stream": lambda: assert_valid_estimate(model.stream().update(data())),
        "predictive": lambda: model.predictive(data()).means,
        "forecast": lambda: assert_valid_estimate(model.forecast(data(), steps=1)),
        "residuals": lambda: model.residuals(data()),
        "sample_states": lambda: np.testing.assert_equal(np.isfinite(model.sample_states(data(), 2, seed=0)), True),
        **({"decode": check_decode} if isinstance(model, lt.HMM) else {}),
        **({"fit": check_fit} if fit else {}),
    }
    succeeded = set()
    for name, operation in operations.items():
        try:
            operation()
            succeeded.add(name)
        except lt.LatentiaError as error:
            assert len(str(error)) > 20
    return succeeded


def create_corrupted_table(rng):
    """Return the table, possibly truncated, with an unusual value in one row, a range of rows or all rows."""
    table = {
        name: column[: rng.choice([1, 3, 30, 30, 30])] if name == "day" else column
        for name, column in saved_models.create_table().items()
    }
    rows, cell = len(table["day"]), INVALID_CELLS[rng.integers(len(INVALID_CELLS))]
    start = rng.integers(rows)
    row_slice = (slice(start, start + 1), slice(start, start + 9), slice(None))[rng.integers(3)]
    for name in [name for name in table if name != "day"]:
        table[name] = table[name][:rows].astype(object)
        if rng.random() < (0.15 if name == "u" else 0.7):
            table[name][row_slice] = cell
    return table


@pytest.mark.parametrize("name", saved_models.MODELS)
def test_invalid_data_gives_a_valid_result_or_a_clear_error(name, trial_count=8):
    model, rng = load_saved(name), np.random.default_rng(len(name))
    assert run_all_operations(model, lambda: saved_models.data(name)) >= {"log_likelihood", "filter", "stream"}
    for _ in range(trial_count):
        table = create_corrupted_table(rng)
        run_all_operations(model, lambda table=table: saved_models.data(name, table))


def iterate_locations(node):
    """Yield every (container, key) in a JSON document."""
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from iterate_locations(node[key])


@pytest.mark.parametrize("name", saved_models.MODELS)
@pytest.mark.parametrize("kind", ["", ".stream"])
def test_corrupted_file_is_rejected_or_loads_as_a_valid_model(name, kind, tmp_path, trial_count=25):
    rng, path, table = np.random.default_rng(len(name)), tmp_path / "damaged.json", saved_models.create_table()
    early, late = ({key: column[rows] for key, column in table.items()} for rows in (slice(20), slice(60, 66)))
    for _ in range(trial_count):
        document = json.loads((SAVED / f"{name}{kind}.json").read_text())
        locations = list(iterate_locations(document))
        named_locations = [location for location in locations if isinstance(location[0], dict)]
        container, key = (pool := (named_locations, locations)[rng.integers(2)])[rng.integers(len(pool))]
        if rng.random() < 0.2:
            del container[key]
        else:
            container[key] = INVALID_FIELDS[rng.integers(len(INVALID_FIELDS))]
        path.write_text(json.dumps(document))
        try:
            loaded = load_saved(name, path)
            if kind:
                assert_valid_estimate(loaded.update(saved_models.data(name, late)))
            else:
                run_all_operations(loaded, lambda: saved_models.data(name, early), fit=False)
        except lt.LatentiaError as error:
            assert len(str(error)) > 20
        except Exception as error:  # The user's own function may reject corrupted `params`.
            if "raised by the dynamics function" not in " ".join(getattr(error, "__notes__", ())):
                raise
