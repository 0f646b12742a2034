"""Row order is preserved in tables that are large enough for DuckDB to scan on several threads."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import latentia as lt

ROW_COUNT = 300_000
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path, row_group_size=50_000),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_text_columns_keep_row_order(tmp_path, suffix):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "site": np.repeat(["south", "north", "west"], ROW_COUNT // 3),
            "weather": rng.choice(["sun", "rain"], ROW_COUNT),
        }
    )
    path = tmp_path / f"table.{suffix}"
    WRITERS[suffix](frame, path)
    emission = lt.Categorical([[0.9, 0.1], [0.1, 0.9]], symbols=["sun", "rain"])
    model = lt.HMM(2, emission, [[0.6, 0.4], [0.4, 0.6]], [0.7, 0.3])
    lt.set_threads(4)
    actual, expected = (model.decode(lt.Data(source, columns=["weather"], by="site")) for source in (path, frame))
    assert_array_equal(actual.states, expected.states)
