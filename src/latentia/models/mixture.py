"""Mixture models: HMMs whose initial distribution and transition matrix rows are all equal."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self, cast, override

from numpy.typing import ArrayLike

from latentia.core.arrays import DataSource, Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.data.roles import Roles
from latentia.emissions.base import Emission
from latentia.inference.hmm.memoryless import compute_mixture_log_likelihood
from latentia.inference.hmm.tiles import Tiles
from latentia.models.hmm import HMM
from latentia.parameters.group import Fixed, ParameterGroup
from latentia.parameters.priors import Dirichlet
from latentia.transitions.initial import Stationary
from latentia.transitions.weights import ConstantWeights, WeightedTransitions


class Memoryless(HMM):
    """An HMM whose next state does not depend on the current state, so that rows are scored without a recursion.

    Parameters
    ----------
    states, emission, roles
        As in `HMM`.
    transitions : Weighted
        Transitions whose weights are also the initial distribution.
    """

    transitions: WeightedTransitions[Any]

    def __init__(
        self,
        states: int | Sequence[str],
        emission: Emission,
        transitions: WeightedTransitions[Any],
        roles: Roles | None,
    ) -> None:
        super().__init__(states, emission, transitions, roles=roles)
        if emission.state_lag:
            raise ModelError(t"{type(self).__name__} has independent states, so {Option('form', 'mean')} needs an HMM.")
        self.__setstate__({"initial": self.with_groups().initial})

    @property
    def weights(self) -> Floats:
        """Each state's fraction of the rows, of shape (K,)."""
        return self.transitions.weights

    @property
    def prior(self) -> Dirichlet | None:
        """The prior on the weights."""
        return self.transitions.prior

    @property
    def fixed(self) -> Fixed:
        """The weights that `lt.fit` does not estimate."""
        return self.transitions.fixed

    @override
    def log_likelihood(self, data: DataSource) -> float:
        total = self._sum_log_densities(self._create_engine(data).tiles)
        return total if math.isfinite(total) else super().log_likelihood(data)  # The recursion diagnoses the row.

    @override
    def with_groups(self, **groups: ParameterGroup) -> Self:
        transitions = cast(WeightedTransitions, groups.get("transitions", self.transitions))
        groups["initial"] = Stationary().replace_unchecked(probs=transitions.weights)
        return self.replace_unchecked(**groups)

    @override
    def list_unset_parameters(self) -> list[str]:
        return [name.removeprefix("transitions.") for name in super().list_unset_parameters()]

    @abstractmethod
    def _sum_log_densities(self, tiles: Tiles) -> float:
        """Return Σ log p(row | earlier rows) over the scored rows."""


class MixtureModel(Memoryless):
    """Independent rows, each drawn from state k of the emission with probability `weights[k]`.

    It supports every operation of `HMM`.

    Parameters
    ----------
    states : int or sequence of str
        Number of components, K, or their names.
    emission : Emission
        Distribution of each component.
    weights : array_like of shape (K,), optional
        Probability of each component.
    prior : Dirichlet, optional
        Prior on the weights.
    fixed : str or mapping, optional
        "weights", or a mask by that name, to exclude weights from estimation.
    roles : Roles, optional
        Column roles of the training data. `lt.fit` sets them.

    Examples
    --------
    >>> model = lt.MixtureModel(2, lt.Gaussian([0, 4], [1, 1]), weights=[0.25, 0.75])
    >>> model.filter([2]).probs.round(2)
    array([[0.25, 0.75]])
    """

    saved_type = "MixtureModel"

    def __init__(
        self,
        states: int | Sequence[str],
        emission: Emission,
        weights: ArrayLike | None = None,
        *,
        prior: Dirichlet | None = None,
        fixed: Fixed = None,
        roles: Roles | None = None,
    ) -> None:
        super().__init__(states, emission, ConstantWeights(weights, prior=prior, fixed=fixed), roles)

    @override
    def _sum_log_densities(self, tiles: Tiles) -> float:
        return compute_mixture_log_likelihood(self.hmm_parameters, tiles)
