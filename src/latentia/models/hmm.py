"""The hidden Markov model."""

from contextlib import suppress
from functools import cached_property
from typing import override

import numpy as np

from latentia.core.arrays import DataSource, Floats, Ints, Seed
from latentia.core.errors import DataError
from latentia.core.validation import create_generator, validate_integer
from latentia.data.dataset import SequenceDataset
from latentia.inference.hmm.engine import Engine
from latentia.inference.hmm.engine_factory import create_engine
from latentia.inference.hmm.forward_backward import count_scored_rows
from latentia.inference.hmm.results import Decoded, Filtered, Sample, Smoothed
from latentia.inference.hmm.short_sequence import (
    SequenceKernels,
    ShortSequenceEngine,
    create_sequence_kernels,
    is_short_sequence,
)
from latentia.inference.results import Prediction, Residuals
from latentia.io.data import Data
from latentia.io.future import validate_path_count
from latentia.io.snapshots import snapshot_for_display, snapshot_for_prediction
from latentia.models.hmm_structure import HMMStructure
from latentia.transitions.edges import EdgeTransitions
from latentia.transitions.initial import Stationary
lazy from latentia.inference.hmm.forecast import compute_forecast
lazy from latentia.inference.hmm.labels import condition_on_labels
lazy from latentia.inference.hmm.path_sampling import sample_posterior_paths
lazy from latentia.inference.hmm.prediction import HMMPrediction, StateMixture, report_states
lazy from latentia.inference.hmm.sequential.engine import create_sequential_engine
lazy from latentia.inference.hmm.sequential.forecast import compute_sequential_forecast
lazy from latentia.inference.hmm.sequential.n_best import find_best_paths
lazy from latentia.inference.hmm.sequential.stream import SequentialStream
lazy from latentia.inference.hmm.simulation import Simulator
lazy from latentia.inference.hmm.simulation_rows import create_sample_rows
lazy from latentia.inference.hmm.stream import HMMStream

_MAX_BEST_PATHS = 100_000
_MAX_SHORT_CELLS = 1024


class HMM(HMMStructure):
    """A hidden Markov model with three components: `initial`, `transitions` and `emission`.

    `lt.fit` estimates the parameters, and takes those that are set as its starting point.

    Parameters
    ----------
    states : int or sequence of str
        Number of states, K, or their names.
    emission : Emission
        Distribution of an observation given its state, such as ``lt.Gaussian()``.
    transitions : array_like of shape (K, K) or Transitions, optional
        Transition matrix, or a transition model such as `lt.Logistic`.
    initial : array_like of shape (K,), Initial or "stationary", optional
        Distribution of the first state. "stationary" ties it to the transition matrix.
    final : array_like of shape (K,), optional
        Non-negative weights that multiply the probability of each path by its last state, without renormalization.
        Streams, forecasts and `sample` ignore them, because their sequences have not ended.
    roles : Roles, optional
        Column roles of the training data. `lt.fit` sets them.

    Examples
    --------
    >>> model = lt.HMM(["low", "high"], lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], "stationary")
    >>> model.decode([0.1, -0.3, 5.2, 4.9]).states
    array([0, 0, 1, 1])
    """

    saved_type = "HMM"
    compiled_arguments = frozenset({"states", "emission", "transitions", "initial", "roles"})

    @override
    def log_likelihood(self, data: DataSource) -> float:
        """Compute log p(data).

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.

        Returns
        -------
        float
            The sum over the sequences. It is -inf for data that the model cannot produce.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
        >>> round(model.log_likelihood([0, 5]), 3)
        -4.834
        """
        parameters = self.hmm_parameters
        return self._create_engine(data).compute_log_likelihood(parameters)

    @override
    def score_sequences(self, data: DataSource) -> Floats:
        """Compute the log-likelihood of each sequence.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.

        Returns
        -------
        ndarray of shape (sequences,)
            In order of first appearance. It is -inf for a sequence that the model cannot produce.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
        >>> model.score_sequences(lt.Data([0, 5, 0], lengths=[2, 1])).round(3)
        array([-4.834, -1.612])
        """
        parameters, dataset = self.hmm_parameters, self.prepare_data(data)
        if not self.is_sequential:
            with suppress(DataError):  # The faster engine stops at an impossible row.
                log_densities = create_engine(self, dataset).filter(parameters)[1][2]
                return np.add.reduceat(np.asarray(log_densities), dataset.sequence_offsets[:-1])
        chain = self.history_model
        return create_sequential_engine(chain, dataset).score_sequences(chain.hmm_parameters)

    @override
    def filter(self, data: DataSource) -> Filtered:
        """Compute each row's state probabilities given the rows up to it, and given the rows before it.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.

        Returns
        -------
        Filtered
            `probs`, `predicted`, `log_densities` and `log_likelihood`.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
        >>> model.filter([0, 2.5]).probs[-1].round(2)
        array([0.9, 0.1])
        """
        dataset, probs, predicted, log_densities, log_likelihood = self._run_filter(data)
        return Filtered(self, _snapshot_rows(dataset, data), probs, predicted, log_densities, log_likelihood)

    @override
    def smooth(self, data: DataSource, *, pairs: bool = False) -> Smoothed:
        """Compute each row's state probabilities given all rows.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.
        pairs : bool, default False
            Whether to compute the probability of each transition into each row too.

        Returns
        -------
        Smoothed
            `probs`, `pair_probs` and `log_likelihood`.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
        >>> model.smooth([2.5, 5]).probs[0].round(2)
        array([0.11, 0.89])
        """
        parameters, engine = self.hmm_parameters, self._create_engine(data)
        dataset, (log_likelihood, arrays) = engine.dataset, engine.smooth(parameters, pairs)
        probs, pair_probs = dataset.to_input_order(arrays[0]), dataset.to_input_order(arrays[1]) if pairs else None
        return Smoothed(self, _snapshot_rows(dataset, data), probs, pair_probs, log_likelihood)

    def decode(self, data: DataSource, *, use_labels: bool = False) -> Decoded:
        """Find the most probable state path by the Viterbi algorithm.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.
        use_labels : bool, default False
            Whether the path must agree with the known states in ``lt.Data(..., labels=)``.

        Returns
        -------
        Decoded
            `states`, `log_prob` and `segments()`.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
        >>> model.decode([0, 0, 5]).states
        array([0, 0, 1])
        """
        parameters = self.hmm_parameters
        engine = self._create_engine(self.prepare_data(data, with_labels=True) if use_labels else data)
        if use_labels:
            column = data.labels if isinstance(data, Data) else None
            parameters = condition_on_labels(parameters, self.names, engine.dataset, column)
        dataset, (log_prob, (states,)) = engine.dataset, engine.decode(parameters)
        return Decoded(self, _snapshot_rows(dataset, data), dataset.to_input_order(states), log_prob)

    def decode_n_best(self, data: DataSource, n: int) -> list[Decoded]:
        """Find the most probable state paths. With several sequences, a path runs through all of them.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.
        n : int
            Number of paths.

        Returns
        -------
        list of Decoded
            Distinct paths, best first. There are fewer than `n` only if no others are possible.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
        >>> [path.states.tolist() for path in model.decode_n_best([0, 2.5, 5], 2)]
        [[0, 0, 1], [0, 1, 1]]
        """
        chain, dataset = self.history_model, self.prepare_data(data)
        path_count = validate_path_count(validate_integer("n", n, 1, _MAX_BEST_PATHS), dataset)
        suffix_count = self.n_states**self.emission.state_lag
        paths = find_best_paths(create_sequential_engine(chain, dataset), chain.hmm_parameters, path_count)
        snapshot = snapshot_for_display(dataset)
        return [
            Decoded(self, snapshot, dataset.to_input_order(states // suffix_count), log_prob)
            for log_prob, states in paths
        ]

    @override
    def predictive(self, data: DataSource) -> Prediction:
        """Compute the distribution of each row given the rows before it.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.

        Returns
        -------
        Prediction
            Moments, distribution functions and quantiles. They are NaN where an autoregression lacks its context.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
        >>> model.predictive([0, 5]).means[:, 0].round(2)
        array([2.5, 0.5])
        """
        if self.emission.state_lag:
            return report_states(self, self.history_model.predictive(data))
        dataset, _, predicted, log_densities, _ = self._run_filter(data)
        snapshot = snapshot_for_prediction(dataset)
        distribution = StateMixture(self.emission, snapshot, predicted)
        return HMMPrediction(self, snapshot, distribution, predicted, log_densities=log_densities)

    @override
    def residuals(self, data: DataSource, *, seed: Seed = 0) -> Residuals:
        """Compute one-step-ahead normal scores, which are standard normal if the model is correct.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.
        seed : int or numpy.random.Generator, default 0
            Randomizes the scores of counts and symbols, which makes them normal too.

        Returns
        -------
        Residuals
            An array of shape (rows, columns), with NaN where a cell is not scored.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [1, 0])
        >>> model.residuals([1.5])[:, 0].round(2)
        array([1.5])
        """
        filtered = self.history_model.filter(data)
        scores = StateMixture(filtered.model.emission, filtered.data, filtered.predicted).compute_normal_scores(seed)
        return Residuals(scores, self, filtered.data)

    @override
    def forecast(
        self, data: DataSource, steps: int | None = None, *, future: DataSource = None, seed: Seed = 0
    ) -> Prediction:
        """Compute the distribution of the rows that follow each sequence.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.
        steps : int, optional
            Number of rows to forecast per sequence. Defaults to 1.
        future : table, optional
            Times and inputs of the rows to forecast, in place of `steps`.
        seed : int or numpy.random.Generator, default 0
            Used only where feedback from the observations leaves no closed form.

        Returns
        -------
        Prediction
            Moments, distribution functions, quantiles and joint paths.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
        >>> model.forecast([5, 5], steps=2).means[:, 0].round(2)
        array([4. , 3.3])
        """
        if isinstance(self.transitions, EdgeTransitions):
            return compute_sequential_forecast(self, self._create_engine(data).tiles, steps, future, seed)
        if self.final is not None:
            return self.replace_unchecked(final=None).forecast(data, steps, future=future, seed=seed)
        if self.emission.state_lag:
            return report_states(self, self.history_model.forecast(data, steps, future=future, seed=seed))
        return compute_forecast(self, self._create_engine(data).tiles, steps, future, seed)

    @override
    def sample(self, rows: DataSource, *, seed: Seed = None) -> Sample:
        """Simulate states and observations.

        Parameters
        ----------
        rows : int, list of int or table
            The length of one sequence, the lengths of several, or a table of the rows' times and inputs.
        seed : int or numpy.random.Generator, optional
            Source of randomness.

        Returns
        -------
        Sample
            `states` and `observations` of the concatenated sequences.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
        >>> model.sample([60, 40], seed=0).observations.shape
        (100, 1)
        """
        rng = create_generator(seed)
        dataset, feedback_inputs = create_sample_rows(self, rows)
        initial = self.history_model.hmm_parameters.compute_initial_probs(dataset)
        states, observations = Simulator(self.history_model, feedback_inputs).sample_sequences(initial, dataset, rng)
        states //= self.n_states**self.emission.state_lag
        return Sample(self, dataset, dataset.to_input_order(states), dataset.to_input_order(observations))

    @override
    def sample_states(self, data: DataSource, n: int = 1, *, seed: Seed = None) -> Ints:
        """Sample state paths from their joint distribution given all rows.

        Parameters
        ----------
        data : array_like, dataframe, path or Data
            Observed sequences.
        n : int, default 1
            Number of paths.
        seed : int or numpy.random.Generator, optional
            Source of randomness.

        Returns
        -------
        ndarray of shape (n, rows)
            State indices.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
        >>> model.sample_states([0, 0, 5], seed=0)
        array([[0, 0, 1]])
        """
        if self.emission.state_lag:
            return self.history_model.sample_states(data, n, seed=seed) // int(self.n_states**self.emission.state_lag)
        engine = self._create_engine(data)
        path_count = validate_path_count(n, engine.dataset)
        parameters, rng = self.hmm_parameters, create_generator(seed)
        if self.is_sequential:
            paths = create_sequential_engine(self, engine.dataset).sample_paths(parameters, path_count, rng)
        else:
            paths = sample_posterior_paths(parameters, engine.tiles, path_count, rng)
        return engine.dataset.to_input_order(paths.T).T

    @override
    def stream(self) -> HMMStream:
        """Create a filter that takes the rows of one sequence incrementally.

        Returns
        -------
        HMMStream
            A stream with `update`, `forecast` and `save`.

        Examples
        --------
        >>> model = lt.HMM(2, lt.Gaussian([0, 5], [1, 1]), [[0.9, 0.1], [0.2, 0.8]], [0.5, 0.5])
        >>> model.stream().update(2.5).probs
        array([0.5, 0.5])
        """
        return SequentialStream(self) if isinstance(self.transitions, EdgeTransitions) else HMMStream(self)

    def count_scored_rows(self, dataset: SequenceDataset) -> int:
        """Count the rows that contribute to the log-likelihood.

        Parameters
        ----------
        dataset : SequenceDataset
            Result of `prepare_data`.

        Returns
        -------
        int
            Number of scored rows.
        """
        return count_scored_rows(self.hmm_parameters.emission, 0, create_engine(self, dataset).tiles)

    def _create_engine(self, data: DataSource) -> Engine:
        dataset = self.prepare_data(data)
        # A prepared dataset comes from a longer operation, which would not repay the compilation of more kernels.
        kernels = self._sequence_kernels if dataset is not data and is_short_sequence(dataset, self.n_states) else None
        if kernels and kernels.is_faster(len(dataset.values)):
            return ShortSequenceEngine(kernels, dataset)
        return create_engine(self, dataset)

    @cached_property
    def _sequence_kernels(self) -> SequenceKernels | None:
        is_supported = self.is_compilable and (self.initial.is_compilable or type(self.initial) is Stationary)
        return create_sequence_kernels(self.hmm_parameters) if is_supported else None

    def _run_filter(self, data: DataSource) -> tuple[SequenceDataset, Floats, Floats, Floats, float]:
        """Return the dataset and then the fields of `Filtered`, in input order."""
        parameters, engine = self.hmm_parameters, self._create_engine(data)
        log_likelihood, arrays = engine.filter(parameters)
        if parameters.row_initial:  # The engine folds it into the densities of the first rows.
            arrays[1] = np.require(arrays[1], requirements="W")
            arrays[1][engine.dataset.sequence_offsets[:-1]] = parameters.compute_initial_probs(engine.dataset)
        probs, predicted, log_densities = map(engine.dataset.to_input_order, arrays)
        return engine.dataset, probs, predicted, log_densities, log_likelihood


def _snapshot_rows(dataset: SequenceDataset, data: DataSource) -> SequenceDataset:
    """Return `snapshot_for_display(dataset)`, which would take a tenth of the time of a call on a short array.

    A dataset that was just created from `data` is not shared, so it suffices to copy its values.
    """
    is_short_array = type(data) is np.ndarray and data.size <= _MAX_SHORT_CELLS
    if not is_short_array or dataset.store or dataset.inputs is not None or dataset.times is not None:
        return snapshot_for_display(dataset)
    dataset.values = dataset.values.copy()
    return dataset
