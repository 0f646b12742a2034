"""The interfaces between a model type and the estimation algorithms.

`M` is the model type, and `S` the type of the statistics that its E-step returns. To make a new model type fittable,
subclass `SearchableObjective` and register the subclass with `estimation.factory.create_objective`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.diagnostics import Diagnostic
from latentia.data.dataset import SequenceDataset
lazy from latentia.backends.cpu.fused.em import LoopSettings

# Cheaper evaluations spend most of their time in the interpreter, where threads only add contention.
MIN_PARALLEL_E_STEP_COST = 7e5


class Occupancy(NamedTuple):
    """The posterior use of each discrete state.

    Attributes
    ----------
    row_counts, self_transition_probs : ndarray of shape (states,)
        Expected number of rows, and expected fraction of the outgoing transitions that are self-transitions.
    """

    row_counts: Floats
    self_transition_probs: Floats


class LoopProgress[M, S](NamedTuple):
    """The result of a `CompiledLoop`.

    Attributes
    ----------
    outcome : int
        PAUSED, STATIONARY, DECLINED or CONVERGED.
    model, log_likelihood, statistics : model, float, S
        The last model and its E-step.
    history : list of float
        Log posterior of the starting model and after each update.
    e_step_count, max_step_length : int, float
        Number of E-steps after the first, and the bound on the next SQUAREM step.
    is_regular : bool
        Whether the model is known to have no diagnostics.
    """

    outcome: int
    model: M
    log_likelihood: float
    statistics: S
    history: list[float]
    e_step_count: int
    max_step_length: float
    is_regular: bool


# Takes a model, the settings and an approximate limit on the updates. Returns None if it cannot evaluate the model.
type CompiledLoop[M, S] = Callable[[M, LoopSettings, int], LoopProgress[M, S] | None]


class SearchSpace[M, S](ABC):
    """The starting models and data subsets that `Search` explores. Only `generate_starts` is required.

    Attributes
    ----------
    has_single_start : bool
        Whether ``starts="auto"`` uses only the first start, as it does for a fully specified model.
    max_auto_starts : int or None
        Otherwise, the most starts that it takes from `generate_starts`.
    screened_start_counts : tuple of int, or None
        If the only start is the best of several runs, their number and how many of them reached its optimum.
    """

    has_single_start: bool
    screened_start_counts: tuple[int, int] | None = None
    max_auto_starts: int | None = None

    @abstractmethod
    def generate_starts(self, rng: np.random.Generator) -> Iterator[M]:
        """Generate starting models.

        Parameters
        ----------
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        iterator of model
            At least one fully specified model, the most promising first. It may be infinite.
        """

    def propose_split_merge(self, model: M, statistics: S, rng: np.random.Generator) -> Iterator[M]:
        """Generate starts that merge two states of a converged model and split a third.

        Parameters
        ----------
        model, statistics : model, S
            The converged model and its E-step statistics.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        iterator of model
            Empty by default.
        """
        return iter(())

    def propose_alternative(self, model: M) -> tuple[M, float] | None:
        """Propose a variant of a fitted model that makes a weaker assumption.

        Parameters
        ----------
        model : model
            The best model of the search.

        Returns
        -------
        tuple of (model, float) or None
            The variant, which replaces `model` if refitting it gains more than the given number of nats.
        """
        return None

    def subsample(self, row_count: int) -> Self:
        """Restrict the data to a sample on which to compare starts.

        Parameters
        ----------
        row_count : int
            Approximate size of the sample.

        Returns
        -------
        Self
            A copy on the sample, or `self` if all rows are used.
        """
        return self

    def select_extreme_segments(self, model: M) -> Self | None:
        """Restrict the data to the segments of extreme likelihood, where a rare state would lie.

        Parameters
        ----------
        model : model
            The model that scores the segments.

        Returns
        -------
        Self or None
            A copy on those segments, or None if the initial sample already covers the data.
        """
        return None


class Objective[M, S](ABC):
    """The log posterior of a model type on one dataset.

    The M-step receives only the statistics of the E-step, so the data may be on disk or on other machines.

    Attributes
    ----------
    dataset : SequenceDataset
        The validated data.
    scored_row_count : int
        Number of rows that contribute to the likelihood.
    e_step_cost : float
        Approximate nanoseconds per E-step, computed from sizes alone so that the search is deterministic.
    max_lag : int
        Number of complete rows that must precede a scored row.
    accelerate : bool
        Whether updates may go beyond the plain EM update. `lt.fit` sets it.
    has_complete_updates : bool
        Whether each update is a full optimizer run, so that a small gain leaves only unidentified directions.
    coordinate_blocks : sequence of slice
        For the result of `get_local_objective`, any parts of a vector that are cheaper to apply where they are zero.
    """

    dataset: SequenceDataset
    scored_row_count: int
    e_step_cost: float
    max_lag = 0
    accelerate = False
    has_complete_updates = False
    coordinate_blocks: Sequence[slice] = ()

    @abstractmethod
    def run_e_step(self, model: M) -> tuple[float, S]:
        """Run the E-step.

        Parameters
        ----------
        model : model
            The current parameters.

        Returns
        -------
        tuple of (float, S)
            The log-likelihood, and the statistics for `run_m_step`.
        """

    @abstractmethod
    def run_m_step(self, model: M, statistics: S) -> M:
        """Run the M-step.

        Parameters
        ----------
        model, statistics : model, S
            The current parameters and their E-step statistics.

        Returns
        -------
        model
            The EM update, or a proposal. The optimizer backtracks if the log posterior decreases.
        """

    @abstractmethod
    def to_unconstrained(self, base: M, model: M) -> Floats:
        """Convert a model's free parameters to a dimensionless, unconstrained vector.

        Parameters
        ----------
        base, model : model
            The model that maps to the zero vector, and the model to convert.

        Returns
        -------
        ndarray of shape (free parameters,)
        """

    @abstractmethod
    def from_unconstrained(self, base: M, vector: Floats) -> M:
        """Invert `to_unconstrained`, or raise `ModelError` if no valid model corresponds to `vector`.

        Parameters
        ----------
        base : model
            The model that maps to the zero vector.
        vector : ndarray of shape (free parameters,)
            Displacement from `base`.

        Returns
        -------
        model
        """

    def compute_log_likelihood(self, model: M) -> float:
        """Compute the log-likelihood of `run_e_step`. Override this to omit the cost of the statistics.

        Parameters
        ----------
        model : model
            The parameters to evaluate.

        Returns
        -------
        float
        """
        return self.run_e_step(model)[0]

    def create_compiled_loop(self, is_concurrent: bool) -> CompiledLoop[M, S] | None:
        """Prepare a loop that makes many EM updates without holding the GIL.

        Parameters
        ----------
        is_concurrent : bool
            Whether several runs share the threads. The result must not depend on the number of threads.

        Returns
        -------
        callable or None
            None by default.
        """
        return None

    def gains_from_threads(self) -> bool:
        """Test whether runs on this objective spend enough time without the GIL to gain from running on threads.

        Returns
        -------
        bool
        """
        return self.e_step_cost > MIN_PARALLEL_E_STEP_COST

    def compute_log_prior(self, model: M) -> float:
        """Compute the log prior density, up to a constant.

        Parameters
        ----------
        model : model
            The parameters to evaluate.

        Returns
        -------
        float
        """
        return 0.0

    def compute_gradient(self, base: M, vector: Floats) -> tuple[float, Floats] | None:
        """Compute the log posterior of `from_unconstrained(base, vector)` and its gradient with respect to `vector`.

        Parameters
        ----------
        base : model
            The model that maps to the zero vector.
        vector : ndarray of shape (free parameters,)
            Displacement from `base`.

        Returns
        -------
        tuple of (float, ndarray of shape (free parameters,)) or None
            `compute_log_likelihood` plus `compute_log_prior`, and its gradient. The default, None, means that there is
            no gradient, and callers then use finite differences of the log posterior.
        """
        return None

    def get_reported_log_likelihood(self, model: M, log_likelihood: float) -> float:
        """Return the value of `Fit.log_likelihood`, which differs from a weighted or joint objective.

        Parameters
        ----------
        model, log_likelihood : model, float
            A model and its log-likelihood from `run_e_step`.

        Returns
        -------
        float
        """
        return log_likelihood

    def get_local_objective(self, model: M) -> Objective[M, S]:
        """Return the objective whose curvature gives the standard errors.

        Parameters
        ----------
        model : model
            The fitted model.

        Returns
        -------
        Objective
            `self` by default.
        """
        return self

    def condition_on_lags(self, lag_count: int) -> Self:
        """Restrict the likelihood to the rows that an autoregression can score.

        Parameters
        ----------
        lag_count : int
            Order of the autoregression.

        Returns
        -------
        Self
        """
        return self

    def escape_boundary(self, model: M, statistics: S) -> M | None:
        """Raise the parameters that EM is increasing from too near zero for the gain to exceed the tolerance.

        Parameters
        ----------
        model, statistics : model, S
            An apparently converged model and its E-step statistics.

        Returns
        -------
        model or None
            The next update with those parameters raised, or None if there are none.
        """
        return None

    def compute_occupancy(self, model: M, statistics: S) -> Occupancy | None:
        """Compute the posterior use of each state.

        Parameters
        ----------
        model, statistics : model, S
            A model and its E-step statistics.

        Returns
        -------
        Occupancy or None
            None if the states are continuous.
        """
        return None

    def list_diagnostics(self, model: M, statistics: S) -> list[Diagnostic]:
        """List a fitted model's defects, such as empty or collapsed states.

        Parameters
        ----------
        model, statistics : model, S
            A model and its E-step statistics.

        Returns
        -------
        list of Diagnostic
        """
        return []

    def finalize_model(self, model: M) -> M:
        """Convert the best model to its canonical form, for example by sorting its states.

        Parameters
        ----------
        model : model
            The best model of the search.

        Returns
        -------
        model
            The value of `Fit.model`.
        """
        return model


class SearchableObjective[M, S](Objective[M, S], SearchSpace[M, S]):
    """An objective with its search space: everything that `lt.fit` requires of a model type."""


# `singledispatch` cannot express that the result depends on the type of its first argument.
type AnyObjective = SearchableObjective[Any, Any]
