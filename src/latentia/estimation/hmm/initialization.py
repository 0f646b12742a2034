"""Starting models for an HMM: partition a sample of the rows in many different ways, and fit each partition."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import CollapseError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.emissions.base import Emission
from latentia.emissions.clustering import run_kmeans, standardize_features
from latentia.estimation.hmm.merge_costs import compute_merge_costs
from latentia.models.hmm import HMM

MIN_ROWS_PER_STATE, SAMPLE_SEGMENT_COUNT = 64, 16
_SAMPLE_ROWS = 8192
_MAX_STARTS, _MAX_PROPOSALS, _MAX_COLLAPSES = 100_000, 1000, 20
_MAX_EIGH_FEATURES, _POWER_ITERATIONS = 128, 20
_SMOOTHING_WEIGHT = 0.01  # Given to the other states, so that a start has no zero probabilities.
_STICKINESS_CYCLE = (0.0, -0.8, 0.9, 0.0, -0.8)


class Initializer[M: HMM]:
    """Creates starting models from a sample of the data.

    Parameters
    ----------
    template : HMM
        The user's model, whose given values every start keeps.
    base_model : HMM
        Its copy with the emission initialized from the full dataset.
    dataset : SequenceDataset
        The data to sample.
    """

    def __init__(self, template: M, base_model: M, dataset: SequenceDataset) -> None:
        self.template, self.base_model, self.state_count = template, base_model, base_model.n_states
        sample_size = max(_SAMPLE_ROWS, MIN_ROWS_PER_STATE * self.state_count)
        self.batch = batch = PackedBatch(dataset.subsample(sample_size, SAMPLE_SEGMENT_COUNT))
        self.row_count = batch.n_rows

    @cached_property
    def has_given_locations(self) -> bool:
        """Whether the user gave the states' locations, but left other parameters unset."""
        return bool(self.template.list_unset_parameters()) and self.template.emission.has_state_locations()

    @cached_property
    def _given_names(self) -> list[str]:
        return self.template.emission.get_parameter_names() if self.template.list_unset_parameters() else []

    @cached_property
    def features(self) -> Floats:
        """The emission's standardized clustering features, with shape (features, rows)."""
        return standardize_features(self.base_model.emission.extract_features(self.batch)[:, : self.row_count])

    @cached_property
    def _features_with_magnitudes(self) -> Floats:
        """The features and their magnitudes, which separate regimes that differ only in variance."""
        return np.concatenate([self.features, standardize_features(np.sqrt(abs(self.features)))])

    @cached_property
    def _relative_positions(self) -> Floats:
        """Each row's position in its sequence, from 0 to 1."""
        dataset, rows = self.batch.dataset, np.arange(self.row_count)
        offsets = dataset.sequence_offsets
        if dataset.source_rows is not None and len(offsets) <= SAMPLE_SEGMENT_COUNT + 1:
            return rows / self.row_count  # These sequences are segments of longer ones.
        lengths = np.diff(offsets)
        return (rows - offsets[:-1].repeat(lengths)) / lengths.repeat(lengths)

    def generate_starts(self, rng: np.random.Generator) -> Iterator[M]:
        """Generate starts from partitions of the sample.

        Parameters
        ----------
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        iterator of HMM
            Practically unlimited, unless there is only one partition or the locations are given.
        """
        state_count, emission = self.state_count, self.base_model.emission
        if self.has_given_locations:
            for stickiness in (0.9, 0.5, 0.99):
                yield self._create_model(emission, create_sticky_matrix(state_count, stickiness))
            return
        collapse_count, is_multimodal = 0, state_count > 1 or emission.has_components
        for index in range(_MAX_STARTS if is_multimodal else 1):
            states = self._partition_rows(index, rng) if is_multimodal else np.zeros(self.row_count, np.int64)
            if index % 2 == 0 and self.template.transitions.distinguishes_states():
                # The chain is often left-to-right, so number the states in order of their mean position.
                position_sums = np.bincount(states, self._relative_positions, state_count)
                mean_positions = position_sums / (np.bincount(states, minlength=state_count) + 1)
                states = mean_positions.argsort().argsort()[states]
            try:
                yield self._fit_partition(states, _STICKINESS_CYCLE[index % len(_STICKINESS_CYCLE)], rng)
            except CollapseError:
                collapse_count += 1
                if not is_multimodal or collapse_count > max(_MAX_COLLAPSES, index):
                    raise

    def propose_split_merge(self, model: M, transition_counts: Floats, rng: np.random.Generator) -> Iterator[M]:
        """Generate starts that merge an empty or redundant state into another, and reuse it to split a third.

        Parameters
        ----------
        model : HMM
            A converged model.
        transition_counts : ndarray of shape (states, states)
            Its expected transition counts.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        iterator of HMM
        """
        state_count, row_count = self.state_count, self.row_count
        if self.has_given_locations or state_count < 3:
            return
        state_probs, costs = compute_merge_costs(model, self.batch)
        state_sizes = state_probs.sum(axis=1) + _SMOOTHING_WEIGHT
        np.fill_diagonal(costs, np.inf)
        nearest_states, states_by_cost = costs.argmin(axis=1), costs.min(axis=1).argsort()
        for _ in range(_MAX_PROPOSALS):
            freed = states_by_cost[min(rng.geometric(0.4) - 1, state_count - 1)]
            weights, counts, merged = state_probs.copy(), transition_counts.copy(), nearest_states[freed]
            weights[merged] += weights[freed]
            counts[merged] += counts[freed]
            counts[:, merged] += counts[:, freed]

            split_odds = np.sqrt(state_sizes) * (np.arange(state_count) != freed)
            split = rng.choice(state_count, p=split_odds / split_odds.sum())
            indicator = self._split_rows(weights[split, :row_count], rng)
            weights[freed] = weights[split] * np.pad(indicator, (0, self.batch.size - row_count))
            weights[split] -= weights[freed]
            fraction = (weights[freed].sum() + 0.5) / (weights[freed].sum() + weights[split].sum() + 1)
            counts[freed], counts[:, freed] = counts[split], counts[:, split] * fraction
            counts[freed, freed] = counts[split, split] * fraction
            counts[:, split] *= 1 - fraction

            pair = np.ix_([split, freed], [split, freed])
            counts[pair] += rng.choice([0, 0.8]) * (np.diag(counts[pair].sum(axis=1)) - counts[pair])
            counts += (_SMOOTHING_WEIGHT * counts.sum(axis=1, keepdims=True) + 0.1) / state_count
            weights += _SMOOTHING_WEIGHT / state_count / row_count
            with suppress(CollapseError):
                yield self.fit_weights(weights, counts / counts.sum(axis=1, keepdims=True), rng)

    def fit_weights(self, weights: Floats, matrix: Floats, rng: np.random.Generator) -> M:
        """Create the start whose unset parameters best fit soft state assignments.

        Parameters
        ----------
        weights : ndarray of shape (states, batch.size)
            Weight of each row of the sample in each state.
        matrix : ndarray of shape (states, states)
            Transition matrix to approximate.
        rng : numpy.random.Generator
            Source of randomness.

        Returns
        -------
        HMM
        """
        emission, given_names = self.base_model.emission, self._given_names
        if not given_names:
            return self._create_model(emission.fit_weighted(self.batch, weights, rng), matrix)
        fitted = emission.fix_parameters(given_names).fit_weighted(self.batch, weights, rng)
        return self._create_model(fitted.copy_fixed_masks(emission), matrix)

    def _split_rows(self, weights: Floats, rng: np.random.Generator) -> Floats:
        """Return the indicator of the rows beyond a weighted quantile of a random projection, or of the radius."""
        weights = (weights + 1e-9) / (weights + 1e-9).sum()
        centered = self.features - (self.features @ weights)[:, None]
        variate = rng.random()
        scores = (centered**2).sum(axis=0) if variate < 0.2 else rng.standard_normal(len(centered)) @ centered
        if 0.2 <= variate < 0.6:  # One power iteration rotates the projection toward the state's principal axis.
            scores = centered @ (weights * scores) @ centered
        if rng.random() < 0.4:
            width = 4 * 4 ** rng.random()
            sums, totals = _compute_moving_average(np.array([weights * scores, weights]), width)
            scores = sums / totals.clip(1e-300)
        order, indicator = scores.argsort(), np.empty(self.row_count)
        indicator[order] = weights[order].cumsum() > rng.choice([0.5, 0.5, 0.75, 0.92])
        return indicator

    def _partition_rows(self, index: int, rng: np.random.Generator) -> Ints:
        """Assign each row a state. The first five starts use standard heuristics, and later ones randomize them."""
        state_count, features = self.state_count, self.features
        max_width = max(self.row_count / (2 * state_count), 2)
        match index:
            case 0:
                return run_kmeans(features, state_count, rng)
            case 1:
                return _partition_by_rank(_compute_principal_component(features), np.ones(state_count))
            case 2:
                averages = _compute_moving_average(self._features_with_magnitudes, np.sqrt(max_width))
                return run_kmeans(averages, state_count, rng)
            case 3:
                return run_kmeans(_compute_moving_average(features, max_width / 8), state_count, rng)
            case 4:
                return _partition_by_rank(self._relative_positions, np.ones(state_count))
        if rng.random() < 0.4:
            features = self._features_with_magnitudes
        if rng.random() < 0.6:
            features = _compute_moving_average(features, max_width ** (rng.random() ** 2))
        if rng.random() < 0.3:
            projection = rng.standard_normal(len(features)) @ features
            return _partition_by_rank(projection, rng.dirichlet(np.full(state_count, 2.0)))
        scales = rng.exponential(size=(len(features), 1))
        return run_kmeans(features * scales, state_count, rng, int(rng.choice([0, 2, 8])))

    def _fit_partition(self, states: Ints, stickiness: float, rng: np.random.Generator) -> M:
        """Fit hard assignments. A positive `stickiness` favors self-transitions, and a negative one independence."""
        state_count, row_count = self.state_count, self.row_count
        weights, state_sizes = np.zeros((state_count, self.batch.size)), np.bincount(states, minlength=state_count)
        weights[:, :row_count] = _SMOOTHING_WEIGHT / state_count * (state_sizes[:, None] + 1) / row_count
        weights[states, np.arange(row_count)] = 1
        pair_counts = np.bincount(states[:-1] * state_count + states[1:], minlength=state_count**2)
        counts = pair_counts.reshape(state_count, state_count) + 1 / state_count
        matrix = counts / counts.sum(axis=1, keepdims=True)
        if stickiness < 0:
            matrix -= stickiness * (counts.sum(axis=0) / counts.sum() - matrix)
        else:
            matrix += stickiness * (np.eye(state_count) - matrix) * np.clip(2 - 2 * matrix.diagonal(), 0, 1)[:, None]
        return self.fit_weights(weights, matrix, rng)

    def _create_model(self, emission: Emission, matrix: Floats) -> M:
        initial, transitions = self.base_model.initial, self.base_model.transitions.initialize_from_matrix(matrix)
        if initial.probs is None and not initial.is_row_dependent:
            initial = initial.replace_unchecked(probs=np.full(self.state_count, 1 / self.state_count))
        return self.base_model.with_groups(initial=initial, transitions=transitions, emission=emission)


def create_sticky_matrix(state_count: int, stickiness: float) -> Floats:
    """Create a transition matrix that mixes the identity with uniform transitions.

    Parameters
    ----------
    state_count, stickiness : int, float
        Number of states, and weight of the identity.

    Returns
    -------
    ndarray of shape (states, states)
    """
    return stickiness * np.eye(state_count) + (1 - stickiness) / state_count


def _compute_moving_average(features: Floats, width: float) -> Floats:
    half_width, row_count = int(width / 2), features.shape[1]
    if not half_width:
        return features
    # The cumulative sums of ones and of the features, which are constant beyond both ends.
    sums = np.zeros((len(features) + 1, row_count + 2 * half_width + 1))
    sums[0, half_width + 1 : -half_width] = np.arange(1, row_count + 1)
    features.cumsum(axis=1, out=sums[1:, half_width + 1 : -half_width])
    sums[:, -half_width:] = sums[:, -half_width - 1, None]
    window_sums = sums[:, -row_count:] - sums[:, :row_count]
    return np.asarray(window_sums[1:] / window_sums[0])


def _compute_principal_component(features: Floats) -> Floats:
    if len(features) <= _MAX_EIGH_FEATURES:
        direction = np.linalg.eigh(features @ features.T)[1][:, -1]
    else:  # Power iteration takes time linear in the number of features.
        direction = features[:, np.vecdot(features.T, features.T).argmax()] + 1e-3
        for _ in range(_POWER_ITERATIONS):
            direction += features @ (direction @ features)
            direction /= np.linalg.norm(direction)
    sign = np.sign(direction[abs(direction) > 1e-6][0])
    return np.asarray(direction * sign @ features)


def _partition_by_rank(values: Floats, proportions: Floats) -> Ints:
    """Assign the rows to groups of the given relative sizes, in ascending order of `values`."""
    row_count = len(values)
    thresholds = proportions.cumsum()[:-1] / proportions.sum() * row_count
    groups = np.empty(row_count, np.int64)
    groups[values.argsort(kind="stable")] = thresholds.searchsorted(np.arange(row_count), side="right")
    return groups
