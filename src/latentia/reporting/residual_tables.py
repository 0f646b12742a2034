"""The table of residual tests in the summary of a fit."""

from dataclasses import replace

import numpy as np

from latentia.estimation.residual_tests import run_residual_tests
from latentia.reporting.layout import Summary, SummaryTable
from latentia.reporting.protocols import FitResult

_SAMPLE_ROWS, _SAMPLE_SEGMENTS = 20_000, 8
_MAX_COLUMNS = 5


def tabulate_residual_tests(fit: FitResult, lag_count: int = 10, coefficient_count: int = 0) -> Summary:
    """Test the residuals of a fit's first few columns, on a sample of long data.

    Parameters
    ----------
    fit : FitResult
        The fit.
    lag_count, coefficient_count : int
        As for `run_residual_tests`.

    Returns
    -------
    Summary
        One table, or none if there are too few residuals.
    """
    sample = replace(fit.data.subsample(_SAMPLE_ROWS, _SAMPLE_SEGMENTS), input_positions=None, labels=None)
    residuals, rows = np.asarray(fit.model.residuals(sample)), [["", "statistic", "p-value"]]
    for name, column in zip(sample.columns[:_MAX_COLUMNS], residuals.T, strict=False):
        prefix = f"{name}: " if len(sample.columns) > 1 else ""
        tests = run_residual_tests(column, sample.sequence_offsets, lag_count, coefficient_count)
        rows += [[prefix + test.name, f"{test.statistic:.2f}", f"{test.p_value:.3f}"] for test in tests]
    return [SummaryTable("Residual tests", rows)] if len(rows) > 1 else []
