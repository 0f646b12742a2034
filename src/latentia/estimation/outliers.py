"""`lt.fit` with a `gate`: a fit to the rows that the fitted model's own gate accepts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np

from latentia.core.arrays import Ints
from latentia.core.errors import LatentiaError, ModelError
from latentia.estimation.result import Fit
from latentia.estimation.specification import FitSpecification
from latentia.inference.innovations import validate_gate
from latentia.models.base import Model
from latentia.models.continuous.base import ContinuousModel
from latentia.models.continuous.switching import SwitchingLinear

_MAX_ROUNDS = 10
_MAX_LISTED_ROWS = 8


def run_gated_fit[M: Model](
    specification: FitSpecification[M], gate: float, run_fit: Callable[[FitSpecification[M]], Fit[M]]
) -> Fit[M]:
    """Alternate between fitting and gating, until the rejected rows repeat.

    Parameters
    ----------
    specification : FitSpecification
        The arguments of `lt.fit`.
    gate : float
        Probability that a row which follows the model is accepted.
    run_fit : callable
        The fit without a gate.

    Returns
    -------
    Fit
        The rejected rows are missing in its data, and a note lists them.
    """
    validate_gate(gate)
    if not isinstance(specification.model, ContinuousModel):
        raise ModelError(t"{'gate':parameter} needs a Kalman or switching model. For an HMM, use lt.StudentT().")
    dataset = specification.model.prepare_data(specification.data)
    if dataset.store:
        raise ModelError(t"{'gate':parameter} needs data in memory, but this data is read in partitions.")
    rows = np.empty(0, int)
    if isinstance(model := specification.model, SwitchingLinear):
        # A regime would learn to explain the outliers, so the first fit omits those of a model with one regime.
        with suppress(LatentiaError):
            single = replace(specification, model=cast("M", model.regimes[0]), data=dataset, learn=None)
            rows = _fit_until_stable(single, gate, run_fit, rows)[1]
    fit, rows = _fit_until_stable(replace(specification, data=dataset), gate, run_fit, rows)
    if not len(rows):
        return fit
    listed = ", ".join(map(str, rows[:_MAX_LISTED_ROWS])) + (", …" if len(rows) > _MAX_LISTED_ROWS else "")
    return fit.with_note(f"The gate rejected {len(rows):,} of {dataset.input_row_count:,} rows: {listed}.")


def _fit_until_stable[M: Model](
    specification: FitSpecification[M], gate: float, run_fit: Callable[[FitSpecification[M]], Fit[M]], rows: Ints
) -> tuple[Fit[M], Ints]:
    """Return the last fit and the input rows that it omits, which are `rows` in the first round."""
    dataset, seen = specification.model.prepare_data(specification.data), set()
    while True:
        values = dataset.to_floats().copy()
        values[dataset.to_input_order(np.arange(len(dataset)))[rows]] = np.nan
        fit = run_fit(replace(specification, data=replace(dataset, values=values)))
        rejected = np.flatnonzero(cast(ContinuousModel, fit.model).filter(dataset, gate=gate).rejected)
        seen.add(rows.tobytes())
        if rejected.tobytes() in seen or len(seen) == _MAX_ROUNDS:
            return fit, rows
        rows = rejected
