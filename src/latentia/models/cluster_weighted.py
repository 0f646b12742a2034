"""The cluster-weighted model: a Gaussian mixture on lagged rows, conditioned on the past."""

from collections.abc import Sequence
from typing import override

from numpy.typing import ArrayLike

from latentia.core.arrays import DataSource
from latentia.core.errors import ModelError
from latentia.core.validation import validate_integer
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Roles
from latentia.emissions.gaussian import Autoregressive, Gaussian
from latentia.inference.hmm.memoryless import compute_conditional_log_likelihood
from latentia.inference.hmm.tiles import Tiles
from latentia.models.mixture import Memoryless
from latentia.parameters.group import Fixed
from latentia.parameters.priors import Dirichlet
from latentia.transitions.gate import Gate


class ClusterWeighted(Memoryless):
    """A nonlinear autoregression composed of local linear ones.

    With x the `order` rows before y, p(y, x) = Σ_k weights[k] · N(x; context k) · N(y; A_k x + c_k, Σ_k).
    `lt.fit` maximizes that joint density, and every operation uses p(y | x).

    Parameters
    ----------
    states : int or sequence of str
        Number of clusters, K, or their names.
    order : int, optional
        Number of lagged rows. Defaults to the order of `emission`, or 1.
    weights : array_like of shape (K,), optional
        Probability of each cluster.
    context : Gaussian, optional
        Distribution of x, lag 1 first. Pass it to set its values, structure or prior.
    emission : Autoregressive, optional
        Distribution of y given x. Pass it to set its values, structure or prior.
    prior, fixed, roles
        As in `MixtureModel`.

    Examples
    --------
    >>> emission = lt.Autoregressive(1, coefficients=[-1, 1], offsets=[0, 0], covariances=[0.1, 0.1])
    >>> model = lt.ClusterWeighted(2, weights=[0.5, 0.5], context=lt.Gaussian([-3, 3], [1, 1]), emission=emission)
    >>> model.forecast([-2.0]).means.round(2)
    array([[2.]])
    """

    saved_type = "ClusterWeighted"
    transitions: Gate

    def __init__(
        self,
        states: int | Sequence[str],
        order: int | None = None,
        *,
        weights: ArrayLike | None = None,
        context: Gaussian | None = None,
        emission: Autoregressive | None = None,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
        roles: Roles | None = None,
    ) -> None:
        if not isinstance(context, Gaussian | None):
            raise ModelError(t"{'context':parameter} must be lt.Gaussian(...); got {context!r}.")
        if not isinstance(emission, Autoregressive | None):
            raise ModelError(t"{'emission':parameter} must be lt.Autoregressive(...); got {emission!r}.")
        if order is None:
            order = emission.order if emission else 1
        self.order = validate_integer("order", order, 1)
        emission, context = emission or Autoregressive(self.order), context or Gaussian()
        if emission.order != self.order:
            raise ModelError(t"{'order':parameter} is {self.order}, but the emission's order is {emission.order}.")
        if context.input_names:
            raise ModelError(
                t"{'context':parameter} takes no inputs; got {list(context.input_names)}. Pass them to the emission."
            )
        super().__init__(states, emission, Gate(self.order, context, weights, prior=prior, fixed=fixed), roles)
        self._validate_column_count(emission.n_columns)

    @property
    def context(self) -> Gaussian:
        """Each cluster's distribution of the last `order` rows."""
        return self.transitions.context

    @override
    def prepare_data(self, data: DataSource, *, with_labels: bool = False) -> SequenceDataset:
        dataset = super().prepare_data(data, with_labels=with_labels)
        self._validate_column_count(len(dataset.columns))
        return dataset

    @override
    def _sum_log_densities(self, tiles: Tiles) -> float:
        return compute_conditional_log_likelihood(self.hmm_parameters, tiles)

    def _validate_column_count(self, column_count: int | None) -> None:
        if column_count and self.context.n_columns not in (None, self.order * column_count):
            raise ModelError(
                t"The {'context':parameter} describes {self.context.n_columns} column(s), but order {self.order} on "
                t"{column_count} column(s) needs {self.order * column_count}."
            )
