"""The operations of the Kalman filter, which the extended and unscented filters inherit."""

from functools import partial
from typing import override

import numpy as np

from latentia.backends.cpu.kalman.layout import GaussianStates
from latentia.core.arrays import DataSource, Floats, Ints, Seed
from latentia.core.validation import create_generator
from latentia.core.values import ValueObject
from latentia.data.dataset import SequenceDataset
from latentia.inference.continuous_results import Filtered, Smoothed
from latentia.inference.innovations import Innovations
from latentia.inference.kalman.filter_pass import FilterPass, ImpossibleError
from latentia.inference.kalman.results import (
    compute_filtered,
    compute_forecast,
    compute_prediction,
    compute_smoothed,
    wrap_entries,
)
from latentia.inference.kalman.smoother import Records, draw_states, require_determined
from latentia.inference.protocols import InferenceMethod
from latentia.inference.results import Prediction, Residuals
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import GaussianSystem
from latentia.io.large.sequence_groups import SequenceGroups, create_sequence_groups
lazy from latentia.inference.kalman.gating import compute_innovations
lazy from latentia.inference.kalman.stream import GaussianStream


class GaussianMethod(ValueObject, InferenceMethod[GaussianSystem]):
    """The Kalman filter and smoother, for a `LinearSystem`. Nonlinear methods override `create_pass`."""

    def __init__(self) -> None:
        pass

    @override
    def log_likelihood(self, model: GaussianSystem, dataset: SequenceDataset) -> float:
        try:
            return self.compute_log_likelihood(model, dataset)
        except ImpossibleError:
            return -np.inf

    @override
    def filter(self, model: GaussianSystem, dataset: SequenceDataset) -> Filtered:
        if groups := self.create_groups(model, dataset):
            return groups.run_operation(partial(self.filter, model))
        return compute_filtered(self.create_pass(model, dataset))[0]

    @override
    def smooth(self, model: GaussianSystem, dataset: SequenceDataset) -> Smoothed:
        if groups := self.create_groups(model, dataset):
            return groups.run_operation(partial(self.smooth, model))
        return compute_smoothed(self.create_pass(model, dataset))

    @override
    def predictive(self, model: GaussianSystem, dataset: SequenceDataset) -> Prediction:
        return compute_prediction(self.create_pass(model, dataset))

    @override
    def forecast(
        self, model: GaussianSystem, past: SequenceDataset, steps: int | None = None, future: DataSource = None
    ) -> Prediction:
        future_rows = model.prepare_future(past, steps, future)
        final_states = self.create_pass(model, past).run_filter()[1]
        return compute_forecast(self, model, past, future_rows, final_states, np.diff(past.sequence_offsets))

    @override
    def sample_states(self, model: GaussianSystem, dataset: SequenceDataset, n: int = 1, seed: Seed = None) -> Floats:
        filter_pass, rng = self.create_pass(model, dataset), create_generator(seed)
        state_count, offsets = filter_pass.state_count, dataset.sequence_offsets
        paths = rng.standard_normal((n, len(dataset), state_count))
        has_diffuse_states = model.get_initial_state()[2].any()
        coefficient_draws = rng.standard_normal((n, len(offsets) - 1, state_count if has_diffuse_states else 0))

        def draw_group(window: RowWindow, factors: Floats, records: Records) -> None:
            group_paths = np.ascontiguousarray(paths[:, window.start : window.stop])
            first, last = offsets.searchsorted([window.start, window.stop])
            draws = coefficient_draws[:, first:last]
            require_determined(draw_states(factors, records, window.rows.sequence_offsets, group_paths, draws))
            paths[:, window.start : window.stop] = group_paths

        filter_pass.run_filter(backward_pass=draw_group)
        return wrap_entries(dataset.reorder_paths(paths), model.state_angles)

    @override
    def residuals(self, model: GaussianSystem, dataset: SequenceDataset) -> Residuals:
        prediction = self.predictive(model, dataset)
        sds = np.sqrt(prediction.variances)
        innovations = dataset.to_input_order(dataset.to_floats()) - prediction.means
        wrap_entries(innovations, model.observation_angles)
        scores = np.divide(innovations, sds, out=np.full(sds.shape, np.nan), where=(sds > 0) & (sds < np.inf))
        return Residuals(scores, model, dataset)

    @override
    def stream(self, model: GaussianSystem, gate: float | None = None, lag: int | None = None) -> GaussianStream:
        return GaussianStream(model, None if type(self) is GaussianMethod else self, gate=gate, lag=lag)

    def compute_innovations(self, model: GaussianSystem, dataset: SequenceDataset, gate: float | None) -> Innovations:
        """Implement `GatingMethod`.

        Parameters
        ----------
        model : GaussianSystem
        dataset : SequenceDataset
        gate : float or None

        Returns
        -------
        Innovations
        """
        return compute_innovations(self.create_pass(model, dataset), gate)

    def compute_log_likelihood(self, model: GaussianSystem, dataset: SequenceDataset) -> float:
        """Compute the log-likelihood, raising `ImpossibleError` where `log_likelihood` returns -inf.

        Parameters
        ----------
        model : GaussianSystem
        dataset : SequenceDataset

        Returns
        -------
        float
        """
        if groups := self.create_groups(model, dataset):
            return sum(groups.map_groups(partial(self.compute_log_likelihood, model)))
        return self.create_pass(model, dataset).compute_log_likelihood()

    def create_groups(self, model: GaussianSystem, dataset: SequenceDataset) -> SequenceGroups | None:
        """Split a dataset that is on disk or on a cluster into groups of complete sequences.

        Parameters
        ----------
        model : GaussianSystem
        dataset : SequenceDataset

        Returns
        -------
        SequenceGroups or None
            None for data in memory, or if a matrix with a time axis needs the rows as one dataset.
        """
        if not dataset.store or model.has_time_axis:
            return None
        # These are the groups of a pass in memory, so the sums are bitwise identical.
        boundaries = [0, *(last for _, last in self.create_pass(model, dataset).iterate_groups())]
        return create_sequence_groups(dataset, dataset.sequence_offsets[boundaries])

    def create_pass(
        self,
        model: GaussianSystem,
        dataset: SequenceDataset,
        initial_states: GaussianStates | None = None,
        origins: Ints | None = None,
    ) -> FilterPass:
        """Create a run of this filter.

        Parameters
        ----------
        model, dataset, initial_states, origins
            See `FilterPass`.

        Returns
        -------
        FilterPass
        """
        return FilterPass(model, dataset, initial_states, origins)


class _SquareRootMethod(GaussianMethod):
    """The Kalman filter without the covariance form."""

    @override
    def create_pass(
        self,
        model: GaussianSystem,
        dataset: SequenceDataset,
        initial_states: GaussianStates | None = None,
        origins: Ints | None = None,
    ) -> FilterPass:
        return FilterPass(model, dataset, initial_states, origins, requires_square_root=True)


KALMAN, SQUARE_ROOT_KALMAN = GaussianMethod(), _SquareRootMethod()
