"""Semi-supervised fitting, where the states of some rows are known.

In standard EM many unlabeled rows outweigh a few labeled ones, and under a misspecified model they redefine the states.
Unlabeled rows therefore have a weight λ ≤ 1 in the emission, and the fit maximizes

    λ · log p(observations, labels) + (1 − λ) · Σ over labeled rows of log p(observation | label).

This is an ordinary EM objective. The Markov chain appears only in the first term, so all rows inform it equally.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Self, cast, override

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from latentia.core.arrays import Floats, Ints
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import LatentiaError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.estimation.em import evaluate_model
from latentia.estimation.hmm.gradient import compute_chain_gradient
from latentia.estimation.hmm.initialization import SAMPLE_SEGMENT_COUNT, Initializer, create_sticky_matrix
from latentia.estimation.hmm.merge_costs import compute_state_probs
from latentia.estimation.hmm.objective import HMMObjective
from latentia.inference.hmm.labels import LabeledEmission, find_labels, map_levels_to_states
from latentia.inference.hmm.parameters import HMMParameters, HMMStatistics
from latentia.models.hmm import HMM

_MIN_LABELS_PER_STATE = 5  # Fewer do not locate a state.
_MAX_ANCHORS_PER_STATE = 256  # Anchors are labeled rows around which samples are taken.
_INITIALIZATION_ROWS, _VALIDATION_ROWS = 1 << 13, 1 << 14
_FOLD_COUNT, _WEIGHT_COUNT, _MAX_VALIDATION_UPDATES = 5, 5, 12
_LOSS_TIE_MARGIN = 0.5  # In misclassified rows.
_MIN_UNLABELED_FRACTION = 0.01  # Total weight of the unlabeled rows at the smallest λ, relative to the labeled rows.


class LabeledObjective[M: HMM](HMMObjective[M]):
    """Baum-Welch on data with labels.

    Parameters
    ----------
    model, dataset : HMM, SequenceDataset
        As in `HMMObjective`.
    label_column : object, optional
        The `labels` argument of `lt.Data`, for error messages.
    unlabeled_weight : float, optional
        λ. By default it is chosen by cross-validation.
    """

    _fitted_model: M | None = None

    def __init__(
        self, model: M, dataset: SequenceDataset, label_column: object = None, unlabeled_weight: float | None = None
    ) -> None:
        self.level_states = map_levels_to_states(model.names, dataset, label_column)
        super().__init__(model, dataset)
        if model.emission.state_lag:  # A label alone does not determine its row's density, which λ < 1 requires.
            unlabeled_weight = 1.0
        self._is_cross_validated = unlabeled_weight is None
        self.unlabeled_weight = 1.0
        self.unlabeled_weight = self._cross_validate_weight() if unlabeled_weight is None else unlabeled_weight

    @override
    def _set_dataset(self, dataset: SequenceDataset) -> None:
        super()._set_dataset(dataset)
        self.label_counts, self._anchor_rows = _count_labels(dataset, self.level_states, self.base_model.n_states)

    @override
    def subsample(self, row_count: int) -> Self:
        return self if row_count >= len(self.dataset) else self.with_dataset(self._sample_around_labels(row_count))

    @override
    def select_extreme_segments(self, model: M) -> None:
        return None  # The samples already contain labeled rows of every state.

    def _sample_around_labels(self, row_count: int) -> SequenceDataset:
        """Sample up to `row_count` rows: half in segments around labels of every state, and half evenly spaced."""
        dataset = self.dataset
        if len(dataset) <= row_count:
            return dataset
        anchor_rows = _thin_rows(self._anchor_rows, row_count // 8)
        length = row_count // 2 // max(len(anchor_rows), 1)
        segments = (anchor_rows - length // 2).clip(0, len(dataset) - length)[:, None] + np.arange(length)
        return dataset.take_rows(np.union1d(segments, dataset.select_sample_rows(row_count // 2, SAMPLE_SEGMENT_COUNT)))

    @override
    def _get_parameters(self, model: M) -> HMMParameters:
        emission = LabeledEmission(model.emission, self.level_states, self.unlabeled_weight)
        return model.hmm_parameters.with_emission(emission, self._context_length)

    @override
    def run_e_step(self, model: M) -> tuple[float, HMMStatistics]:
        joint_log_likelihood, (initial_counts, transition_statistics, statistics) = super().run_e_step(model)
        emission_statistics, labeled_log_likelihood = cast(tuple[object, float], statistics)
        value = self.unlabeled_weight * joint_log_likelihood + (1 - self.unlabeled_weight) * labeled_log_likelihood
        return value, (initial_counts, transition_statistics, emission_statistics)

    @override
    def compute_log_likelihood(self, model: M) -> float:
        if self.unlabeled_weight == 1:
            return super().compute_log_likelihood(model)
        value = self.run_e_step(model)[0]
        if self._fitted_model is None:
            return value
        # All rows informed the chain at full weight, so its standard errors get back the curvature that λ removed.
        chain_model = model.replace_unchecked(emission=self._fitted_model.emission)
        chain_log_posterior = super().compute_log_likelihood(chain_model) + _compute_chain_log_prior(model)
        return value + (1 - self.unlabeled_weight) * chain_log_posterior

    @override
    def _differentiate_log_posterior(self, base: M, model: M) -> tuple[float, Floats]:
        value, gradient = super()._differentiate_log_posterior(base, model)
        if (weight := self.unlabeled_weight) == 1:
            return value, gradient
        # The emission's statistics are already weighted by λ, but those of the chain are not.
        chain_gradient = gradient[: len(gradient) - len(base.emission.to_unconstrained(base.emission))]
        chain_gradient *= weight
        if self._fitted_model is not None:  # The additional term of `compute_log_likelihood`.
            chain_model = model.replace_unchecked(emission=self._fitted_model.emission)
            log_likelihood, statistics = super().run_e_step(chain_model)
            value += (1 - weight) * (log_likelihood + _compute_chain_log_prior(model))
            chain_gradient += (1 - weight) * compute_chain_gradient(base, model, statistics)
        return value, gradient

    @override
    def get_local_objective(self, model: M) -> Self:
        objective = super().get_local_objective(model)
        objective._fitted_model = model
        return objective

    @override
    def compute_log_prior(self, model: M) -> float:
        return self.unlabeled_weight * _compute_chain_log_prior(model) + model.emission.compute_log_prior()

    @override
    def get_reported_log_likelihood(self, model: M, log_likelihood: float) -> float:
        # log p(observations), as from the model's own `log_likelihood`.
        return self.engine.compute_log_likelihood(super()._get_parameters(model))

    @cached_property
    @override
    def _initializer(self) -> Initializer[M]:
        return Initializer(self.template, self.base_model, self._sample_around_labels(_INITIALIZATION_ROWS))

    @override
    def generate_starts(self, rng: np.random.Generator) -> Iterator[M]:
        if self.has_single_start:
            yield self.base_model
        initializer, state_count = self._initializer, self.base_model.n_states
        if self.label_counts.min() < _MIN_LABELS_PER_STATE:
            yield from (self._align_with_labels(model, rng) for model in initializer.generate_starts(rng))
            return
        indices, states = initializer.batch.get_cached(find_labels, self.level_states)
        weights = np.zeros((state_count, initializer.batch.size))
        weights[:, : initializer.row_count] = _MIN_UNLABELED_FRACTION / initializer.row_count
        weights[states, indices] = 1
        # Labels do not identify the components within a state, so those need many starts.
        for stickiness in cycle((0.9, 0.0)) if self.base_model.emission.has_components else (0.9, 0.0):
            yield initializer.fit_weights(weights, create_sticky_matrix(state_count, stickiness), rng)

    def _align_with_labels(self, model: M, rng: np.random.Generator) -> M:
        """Refit an unsupervised start, with exchangeable states permuted to agree with the labels."""
        initializer, state_count = self._initializer, model.n_states
        indices, states = initializer.batch.get_cached(find_labels, self.level_states)
        weights, indicators = compute_state_probs(model, initializer.batch), np.eye(state_count)[states].T
        if not self._has_identified_states():
            weights = weights[linear_sum_assignment(indicators @ weights[:, indices].T, maximize=True)[1]]
        weights[:, indices] = indicators
        weights[:, : initializer.row_count] += _MIN_UNLABELED_FRACTION / initializer.row_count
        counts = weights[:, :-1] @ weights[:, 1:].T + 1 / state_count
        return initializer.fit_weights(weights, counts / counts.sum(axis=1, keepdims=True), rng)

    @override
    def propose_split_merge(self, model: M, statistics: HMMStatistics, rng: np.random.Generator) -> Iterator[M]:
        if self.label_counts.min() >= _MIN_LABELS_PER_STATE:
            return iter(())  # A proposal could gain only by contradicting the labels.
        return super().propose_split_merge(model, statistics, rng)

    @override
    def list_diagnostics(self, model: M, statistics: HMMStatistics) -> list[Diagnostic]:
        diagnostics = super().list_diagnostics(model, statistics)
        if self._is_cross_validated and (weight := self.unlabeled_weight) < 1:
            text = f"Unlabeled rows have weight {weight:.2g}, because larger weights predicted held-out labels worse."
            diagnostics.append(Diagnostic(text))
        return diagnostics

    @override
    def finalize_model(self, model: M) -> M:
        return model

    def _cross_validate_weight(self) -> float:
        """Return the largest λ whose loss on held-out labels is within one standard error of the smallest loss."""
        label_count = int(self.label_counts.sum())
        if label_count == len(self.dataset) or label_count < 2 * _MIN_LABELS_PER_STATE:
            return 1.0
        sample = self.subsample(_VALIDATION_ROWS)
        sample_label_count = sample.label_counts.sum()
        if sample_label_count == len(sample.dataset):
            return 1.0
        labeled_odds = sample_label_count / (len(sample.dataset) - sample_label_count)
        weights = np.geomspace(_MIN_UNLABELED_FRACTION * min(labeled_odds, 1), 1, _WEIGHT_COUNT)
        losses = sample._compute_validation_losses(weights)
        excess_losses = losses - losses[losses.sum(axis=1).argmin()]
        standard_errors = np.sqrt((excess_losses**2).sum(axis=1) + _LOSS_TIE_MARGIN**2)
        weight = weights[excess_losses.sum(axis=1) <= standard_errors].max()
        if weight == 1:
            return 1.0
        # The sample has a higher fraction of labels, so preserve the unlabeled rows' total relative weight.
        return min(float(weight / labeled_odds * label_count / (len(self.dataset) - label_count)), 1.0)

    def _compute_validation_losses(self, weights: Floats) -> Floats:
        """Return the held-out Brier score for each λ and labeled row. It is at most 1, so no wrong label dominates."""
        labels = self.dataset.labels
        assert labels is not None
        rows = np.flatnonzero(~np.isnan(labels))
        states = np.array(self.level_states)[labels[rows].astype(int)]
        indicators = np.eye(self.base_model.n_states)[states]
        folds = np.empty(len(rows), int)
        folds[states.argsort(kind="stable")] = np.arange(len(rows)) % _FOLD_COUNT
        losses = np.ones((len(weights), len(rows)))
        for fold in range(_FOLD_COUNT):
            holdout_mask, training_labels = folds == fold, labels.copy()
            training_labels[rows[holdout_mask]] = np.nan
            training, model = self.with_dataset(replace(self.dataset, labels=training_labels)), None
            for index, weight in enumerate(weights):
                training.unlabeled_weight = weight
                with suppress(LatentiaError):
                    model = run_short_em(training, model or next(training.generate_starts(np.random.default_rng(0))))
                    _, (probs,) = training.engine.smooth(training._get_parameters(model))
                    errors = probs[rows[holdout_mask]] - indicators[holdout_mask]
                    losses[index, holdout_mask] = (errors**2).sum(axis=1) / 2
        return losses


def _compute_chain_log_prior(model: HMM) -> float:
    return model.initial.compute_log_prior() + model.transitions.compute_log_prior()


def run_short_em[M: HMM](objective: HMMObjective[M], model: M) -> M:
    """Run a few plain EM updates.

    Parameters
    ----------
    objective, model : HMMObjective, HMM
        The objective and the starting model.

    Returns
    -------
    HMM
        The best model reached.
    """
    best_model, best_value = model, -np.inf
    for _ in range(_MAX_VALIDATION_UPDATES):
        e_step = evaluate_model(objective, model)
        if e_step.log_posterior < best_value + 1e-3:
            break
        best_model, best_value = model, e_step.log_posterior
        model = objective.run_m_step(model, e_step.statistics)
    return best_model


def _count_labels(dataset: SequenceDataset, level_states: tuple[int, ...], state_count: int) -> tuple[Ints, Ints]:
    """Return the number of labels of each state, and the anchor rows of all states."""
    counts, anchor_rows, offset = np.zeros(state_count, np.int64), [np.empty(0, np.int64)] * state_count, 0
    for window in dataset.iterate_windows():
        rows, states = find_labels(PackedBatch(window), level_states)
        counts += np.bincount(states, minlength=state_count)
        for state in np.unique(states):
            new_rows = offset + _thin_rows(rows[states == state], _MAX_ANCHORS_PER_STATE)
            anchor_rows[state] = np.append(anchor_rows[state], new_rows)
        offset += len(window)
    return counts, np.concatenate([_thin_rows(rows, _MAX_ANCHORS_PER_STATE) for rows in anchor_rows])


def _thin_rows(rows: Ints, max_count: int) -> Ints:
    stride = -(-len(rows) // max(max_count, 1))
    return rows[:: max(stride, 1)]
