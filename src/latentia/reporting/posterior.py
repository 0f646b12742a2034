"""The summary of a posterior."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from latentia.core.arrays import Floats
from latentia.reporting.layout import Summary, SummaryTable
from latentia.reporting.tables import format_number

_MAX_ROWS = 60


class PosteriorResult(Protocol):
    """The part of `lt.Posterior` that its summary reads."""

    @property
    def model(self) -> object:
        """The model."""

    @property
    def draws(self) -> Mapping[str, Floats]:
        """The draws of each parameter."""

    @property
    def priors(self) -> Mapping[str, str]:
        """Description of each free parameter's prior."""

    @property
    def notes(self) -> Sequence[str]:
        """Sentences about the sampling."""

    @property
    def warnings(self) -> Sequence[str]:
        """Sentences about poor convergence."""

    def compute_parameter_columns(self) -> Mapping[str, Floats | list[str]]:
        """Compute the table of the parameters.

        Returns
        -------
        mapping
        """


def summarize_posterior(posterior: PosteriorResult) -> Summary:
    """Summarize the entries that vary, their priors and any warnings.

    Parameters
    ----------
    posterior : Posterior
        The draws.

    Returns
    -------
    Summary
    """
    columns = posterior.compute_parameter_columns()
    rows = [
        [name, *map(format_number, (mean, sd, low, high)), f"{r_hat:.3f}", f"{bulk_ess:.0f}", f"{tail_ess:.0f}"]
        for name, mean, sd, low, high, r_hat, bulk_ess, tail_ess in zip(*map(np.asarray, columns.values()), strict=True)
        if sd > 0
    ]
    chain_count, draw_count = next(iter(posterior.draws.values())).shape[:2]
    omissions = [f"parameters() has {len(rows) - _MAX_ROWS} more rows."] if len(rows) > _MAX_ROWS else []
    return [
        f"Posterior of {type(posterior.model).__name__}: {chain_count} × {draw_count:,} draws.",
        SummaryTable("Parameters, with 95% intervals", [["", *list(columns)[1:]], *rows[:_MAX_ROWS]]),
        *omissions,
        *(f"Prior of {name}: {description}." for name, description in posterior.priors.items()),
        *posterior.notes,
        *posterior.warnings,
    ]
