"""The regressors of a linear emission, in the layout of its kernels."""

import numpy as np

from latentia.backends.cpu.emissions.gaussian import BLOCK_SIZE
from latentia.backends.cpu.emissions.missing_values import Design, MissingValues
from latentia.data.batch import PackedBatch
from latentia.data.roles import NO_LEVELS, InputLevels, Name
from latentia.emissions.inputs import build_terms


def build_design(
    batch: PackedBatch, order: int, input_names: tuple[Name, ...], levels: InputLevels = NO_LEVELS, input_lag: int = 0
) -> tuple[Design, MissingValues | None]:
    """Collect the regressors (lags, then inputs), the observations and the scored mask.

    Parameters
    ----------
    batch : PackedBatch
        Observations.
    order : int
        Number of lags. A row with a missing lag is not scored.
    input_names : tuple
        Inputs to regress on.
    levels : frozendict, optional
        Levels of the categorical inputs.
    input_lag : int, default 0
        Number of lags of the inputs, which follow their current values.

    Returns
    -------
    design : Design
    missing : MissingValues or None
        Missing values in the scored rows, if there are any.
    """
    y = batch.values
    blocks = [batch.get_lagged(lag) for lag in range(1, order + 1)]
    if input_names:
        blocks += [build_terms(batch, input_names, levels, lag) for lag in range(input_lag + 1)]
    x = np.empty((0, batch.size)) if not blocks else blocks[0] if len(blocks) == 1 else np.concatenate(blocks)
    missing_mask = None if batch.is_complete else np.isnan(y)
    scored_mask = batch.get_range_mask(0, batch.n_rows) if missing_mask is None else ~np.all(missing_mask, axis=0)
    if order:
        scored_mask = scored_mask & np.logical_and.reduce(x == x)
    if missing_mask is None or not len(incomplete_rows := np.flatnonzero(missing_mask.any(axis=0) & scored_mask)):
        return (x, y, scored_mask), None
    return (x, y, scored_mask), MissingValues(missing_mask, incomplete_rows, BLOCK_SIZE)
