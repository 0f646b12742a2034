"""The arguments that define a fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from latentia.core.arrays import DataSource
from latentia.core.errors import ModelError
from latentia.estimation.factory import create_objective
from latentia.estimation.objective import SearchableObjective
from latentia.models.base import Model


@dataclass(frozen=True, eq=False)
class FitSpecification[M: Model, D = DataSource]:
    """The arguments from which an objective can be rebuilt, so that a `Fit` need not retain its buffers.

    Attributes
    ----------
    model, data, learn
        As in `lt.fit`. `D` is `SequenceDataset` once the data has been validated.
    lag_count : int
        Score only the rows that an autoregression of this order can score.
    """

    model: M
    data: D
    learn: Sequence[str] | None = None
    lag_count: int = 0

    def create_objective(self) -> SearchableObjective[M, Any]:
        """Validate the arguments and create their objective.

        Returns
        -------
        SearchableObjective
            Its statistics are opaque to the caller.
        """
        if not isinstance(self.model, Model):
            raise ModelError(
                t"{'model':parameter} must be a complete model, such as lt.HMM(2, lt.Gaussian()) or fit.model; got a "
                t"value of type {type(self.model).__name__}. The model comes first, and then the data."
            )
        if not isinstance(self.learn, Iterable | None):
            raise ModelError(t"{'learn':parameter} must be a list of parameter names; got {self.learn!r}.")
        return create_objective(self.model, self.data, self.learn).condition_on_lags(self.lag_count)
