"""The maximum-entropy distribution on a finite set, given the means of some features."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, Self, cast, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.core.messages import Message
from latentia.core.validation import to_finite_array
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.categorical import Categorical, Symbol
from latentia.emissions.collapse import DEFAULT_PRIOR_WEIGHT
from latentia.emissions.family import MISSING_OPTION
from latentia.numerics.line_search import backtrack_step
from latentia.parameters.constraints import REAL, Constraint
from latentia.parameters.group import Fixed, parse_state_parameter
from latentia.parameters.priors import Dirichlet

type FeatureFunction = Callable[[Any], ArrayLike]  # The argument has the type of the support's values.
type Features = FeatureFunction | Sequence[FeatureFunction] | ArrayLike

_MIN_GAIN = 1e-14  # Newton's method stops once the predicted gain in mean log-likelihood is this small.


class MaxEntropy(Categorical):
    """p(y) ∝ exp(coefficients · features(y)) on a finite support.

    Fitting matches each state's feature means, and no other distribution with those means has more entropy.

    Parameters
    ----------
    support : iterable of str or numbers
        The possible values.
    features : callable, list of callables or array_like of shape (support, m)
        Functions of one value, or their table. The table is stored as `feature_values`.
    coefficients : array_like, shape (K, m), optional
        Natural parameters, which determine `probs` and `feature_means`.
    prior : Dirichlet, "auto" or None, default "auto"
        "auto" spreads 10⁻⁶ rows over the support, which keeps the coefficients finite if a feature mean is at the
        boundary of its range.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.

    Examples
    --------
    >>> lt.MaxEntropy(range(1, 7), lambda face: face, coefficients=[[0]]).feature_means.round(6)
    array([[3.5]])
    """

    saved_type = "MaxEntropy"

    coefficients: Floats
    _suggestion = Message(t"Add it to support=, or mark it with {MISSING_OPTION}.")

    def __init__(
        self,
        support: Iterable[Symbol] | None,
        features: Features,
        coefficients: ArrayLike | None = None,
        *,
        prior: Dirichlet | Literal["auto"] | None = "auto",
        fixed: Fixed = None,
    ) -> None:
        self._has_default_prior = isinstance(prior, str) and prior == "auto"
        explicit_prior = None if self._has_default_prior else cast(Dirichlet | None, prior)
        categorical = Categorical(symbols=() if support is None else support, prior=explicit_prior)
        self.support, self.symbols, self.missing = categorical.symbols, categorical.symbols, ()
        self.prior = (
            Dirichlet(1 + DEFAULT_PRIOR_WEIGHT / len(self.support)) if self._has_default_prior else categorical.prior
        )
        self.feature_values = table = _tabulate_features(features, self.support)
        self._set_parameters(coefficients=parse_state_parameter("coefficients", coefficients, REAL))
        if self.coefficients is not None and self.coefficients.shape[1] != table.shape[1]:
            shape = self.coefficients.shape
            raise ModelError(
                t"{'coefficients':parameter} has shape {shape}, but it must be (states, {table.shape[1]} features)."
            )
        self._centered_features = table - table.mean(axis=0)
        self._feature_scales = self._centered_features.std(axis=0)
        if not (
            np.ptp(table, axis=0).all()
            and np.linalg.matrix_rank(self._centered_features / self._feature_scales) == table.shape[1]
        ):
            raise ModelError(
                "On this support a feature is constant, or a linear function of the others, so its coefficient "
                "is not identifiable. Remove it: the probabilities sum to one without it."
            )
        self.fixed = self._parse_fixed(fixed)

    @property
    def features(self) -> Floats:
        """The features of each value of the support, (support, m)."""
        return self.feature_values

    @override
    def get_arguments(self) -> dict[str, object]:
        return super().get_arguments() | {"prior": "auto" if self._has_default_prior else self.prior}

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {"coefficients": Constraint(1 / self._feature_scales)}

    @cached_property
    @override
    def _log_probs(self) -> Floats:
        return _compute_log_softmax(self.coefficients @ self._centered_features.T)

    @cached_property
    @override
    def probs(self) -> Floats | None:  # type: ignore[override]
        """Each value's probability, (K, support), or None until the coefficients are learned."""
        if self.coefficients is None:
            return None
        probs = np.exp(self._log_probs)
        probs.setflags(write=False)
        return probs

    @property
    def feature_means(self) -> Floats:
        """Each state's mean of each feature, (K, m)."""
        return np.exp(self._log_probs) @ self.feature_values

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        if self.coefficients is not None:
            return self
        return self.replace_unchecked(coefficients=np.zeros((state_count, len(self._feature_scales))))

    @override
    def update_parameters(self, statistics: Floats) -> Self:
        counts = statistics + (self.prior.concentration - 1 if self.prior else 0)
        problems = zip(
            counts, self.coefficients * self._feature_scales, ~self.get_fixed_mask("coefficients"), strict=True
        )
        estimates = (
            np.array([_match_moments(self._centered_features / self._feature_scales, *problem) for problem in problems])
            / self._feature_scales
        )
        is_unchanged = (
            self.get_fixed_mask("coefficients")
            | (statistics.sum(axis=1, keepdims=True) < 1e-12) & self._has_default_prior
        )
        return self.replace_unchecked(coefficients=np.where(is_unchanged, self.coefficients, estimates))

    @override
    def compute_parameter_gradients(self, statistics: Floats) -> dict[str, Floats]:
        counts = statistics + (self.prior.concentration - 1 if self.prior else 0)
        expected_counts = counts.sum(axis=1, keepdims=True) * np.exp(self._log_probs)
        return {"coefficients": (counts - expected_counts) @ self._centered_features}

    @override
    def compute_log_prior(self) -> float:
        return float(((self.prior.concentration - 1) * self._log_probs).sum()) if self.prior else 0.0

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        return np.pad(self._centered_features.T, ((0, 0), (0, 1)), constant_values=np.nan)[:, self._get_codes(batch)]


def _compute_log_softmax(scores: Floats) -> Floats:
    scores = scores - scores.max(axis=-1, keepdims=True)
    return scores - np.log(np.exp(scores).sum(axis=-1, keepdims=True))


def _match_moments(table: Floats, counts: Floats, theta: Floats, is_free: Bools) -> Floats:
    """Maximize the concave function Σ counts · log p over the free entries of θ, by Newton's method."""
    if not (counts.any() and is_free.any()):
        return theta
    target = counts / counts.sum()
    theta = max((theta, theta * ~is_free), key=lambda start: target @ _compute_log_softmax(table @ start))
    log_probs = _compute_log_softmax(table @ theta)

    def compute_gain(step: Floats) -> float:
        return float(target @ _compute_log_softmax(table @ (theta + step)) - target @ log_probs)

    for _ in range(200):
        probs = np.exp(log_probs)
        centered = table[:, is_free] - probs @ table[:, is_free]
        gradient, step = (target - probs) @ centered, np.zeros(len(theta))
        step[is_free] = np.linalg.lstsq(centered.T * probs @ centered + 1e-18 * np.eye(len(gradient)), gradient)[0]
        predicted_gain, is_accepted = gradient @ step[is_free], False
        if predicted_gain > _MIN_GAIN:
            # Each halving of the step halves the predicted gain.
            max_trials = math.ceil(math.log2(min(float(predicted_gain) / _MIN_GAIN, 1e300)))
            result = backtrack_step(compute_gain, lambda gain: gain > 0, step, divisor=2, max_trials=max_trials)
            step, is_accepted = result.step, bool(result.is_accepted)
        if not is_accepted:
            return theta + step if abs(step).max() < 1e-3 else theta
        theta = theta + step
        log_probs = _compute_log_softmax(table @ theta)
    return theta


def _tabulate_features(features: Features, support: tuple[Symbol, ...]) -> Floats:
    """Return the features of each value, shape (support, m)."""
    functions = [features] if callable(features) else features if isinstance(features, list | tuple) else ()
    if functions and all(map(callable, functions)):
        features = [np.concatenate([np.ravel(function(value)) for function in functions]) for value in support]
    table = to_finite_array("features", features)
    table = table[:, None] if table.ndim == 1 else table
    if table.ndim != 2 or len(table) != len(support):
        raise ModelError(
            t"{'features':parameter} has shape {table.shape}, but it must be ({len(support)} values, features)."
        )
    return table
