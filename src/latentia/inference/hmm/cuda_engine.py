"""The engine for data on a CUDA device."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, cast, override

import numpy as np

from latentia.backends.cuda.dataset import DeviceDataset
from latentia.backends.cuda.gaussian import MAX_DESIGN_WIDTH
from latentia.backends.cuda.hmm import MAX_STATE_COUNT, DevicePass
from latentia.backends.cuda.runtime import DeviceArray, copy_to_host
from latentia.core.errors import DataError
from latentia.data.batch import PackedBatch
from latentia.emissions.gaussian import Autoregressive, Gaussian
from latentia.emissions.log_likelihoods import LogLikelihoods
from latentia.inference.hmm.engine import TileEngine
from latentia.inference.hmm.outputs import RowResults
from latentia.inference.hmm.parameters import HMMParameters, HMMStatistics
from latentia.inference.hmm.tiles import Tiles
from latentia.transitions.markov import Markov

MAX_DISTINCT_ROW_COUNT = 1 << 16


class _DeviceEmission(NamedTuple):
    """An emission's packed log densities, and the function that maps packed weights to its statistics."""

    log_densities: DeviceArray
    compute_statistics: Callable[[DeviceArray], object]


class CudaEngine(TileEngine):
    """Runs constant transition matrices on the device, and everything else on the CPU engine.

    The CPU engine also runs data whose likelihood is not finite, so errors are the same on both.

    Parameters
    ----------
    tiles : Tiles
        The data on the host. Its dataset's `device` is the same data on the device.
    """

    def __init__(self, tiles: Tiles) -> None:
        super().__init__(tiles)
        self._device = cast(DeviceDataset, tiles.dataset.device)
        self._distinct_batch: PackedBatch | None = None

    @override
    def compute_log_likelihood(self, parameters: HMMParameters) -> float:
        if (result := self._run_forward(parameters)) is None:
            return super().compute_log_likelihood(parameters)
        return result[0].log_likelihood

    @override
    def filter(self, parameters: HMMParameters) -> RowResults:
        if (result := self._run_forward(parameters, 4 * len(parameters.initial))) is None:
            return super().filter(parameters)
        recursions = result[0]
        return self._download_rows(recursions, *recursions.compute_filtered(), recursions.row_log_densities)

    @override
    def smooth(self, parameters: HMMParameters, with_pairs: bool = False) -> RowResults:
        state_count = len(parameters.initial)
        if (result := self._run_forward(parameters, 2 * state_count + 3 * with_pairs * state_count**2)) is None:
            return super().smooth(parameters, with_pairs)
        recursions = result[0]
        pairs = [recursions.compute_pair_probabilities()] if with_pairs else []
        return self._download_rows(recursions, recursions.weights, *pairs)

    @override
    def decode(self, parameters: HMMParameters) -> RowResults:
        if (result := self._run_forward(parameters, len(parameters.initial), is_viterbi=True)) is None:
            return super().decode(parameters)
        return self._download_rows(result[0], result[0].trace_path())

    @override
    def run_e_step(self, parameters: HMMParameters) -> tuple[float, HMMStatistics]:
        if (result := self._run_forward(parameters, len(parameters.initial))) is None:
            return super().run_e_step(parameters)
        recursions, emission = result
        return recursions.log_likelihood, (
            *recursions.compute_counts(),
            emission.compute_statistics(recursions.weights),
        )

    def _run_forward(
        self, parameters: HMMParameters, extra_floats_per_row: int = 0, is_viterbi: bool = False
    ) -> tuple[DevicePass, _DeviceEmission] | None:
        """Run the forward pass on the device. Return None if the CPU engine has to run instead."""
        transitions, state_count = parameters.transitions, len(parameters.initial)
        if type(transitions) is not Markov or state_count > MAX_STATE_COUNT or parameters.context_length:
            return None
        self._device.require_memory(2 * state_count + 5 + extra_floats_per_row)
        if (emission := self._evaluate_emission(parameters)) is None:
            return None
        layout = self._device.layout
        recursions = DevicePass(layout, parameters.initial, transitions.matrix, emission.log_densities, is_viterbi)
        return (recursions, emission) if math.isfinite(recursions.log_likelihood) else None

    def _evaluate_emission(self, parameters: HMMParameters) -> _DeviceEmission | None:
        if type(parameters.emission) is LogLikelihoods:
            return _DeviceEmission(self._device.log_likelihoods.copy(), lambda _: 0.0)
        return self._evaluate_gaussian(parameters) or self._evaluate_distinct_rows(parameters)

    def _evaluate_gaussian(self, parameters: HMMParameters) -> _DeviceEmission | None:
        emission = parameters.emission
        if type(emission) is not Gaussian and type(emission) is not Autoregressive:
            return None
        affine = emission.affine_coefficients
        if affine.shape[1] + affine.shape[2] - 1 > MAX_DESIGN_WIDTH:
            return None
        covariances = emission.dense_covariances
        design = self._device.get_design(
            emission.order, tuple(map(self.dataset.input_names.index, emission.input_names))
        )
        return _DeviceEmission(
            design.compute_log_densities(affine, covariances),
            lambda weights: emission.create_statistics(*design.compute_moments(affine, covariances, weights)),
        )

    def _evaluate_distinct_rows(self, parameters: HMMParameters) -> _DeviceEmission | None:
        """Evaluate the emission's own density on the distinct rows, if it depends on nothing but the row."""
        emission = parameters.emission
        if emission.max_lag or emission.input_names or self.dataset.labels is not None:
            return None
        codes = self._device.codes
        if (code_count := len(codes.distinct_rows)) > MAX_DISTINCT_ROW_COUNT:
            return None
        if self._distinct_batch is None:
            rows = {"values": copy_to_host(codes.distinct_rows), "sequence_offsets": np.array([0, code_count])}
            unused_fields = dict.fromkeys(("inputs", "times", "dt", "source_rows"))
            self._distinct_batch = PackedBatch(self.dataset.with_rows(**rows, **unused_fields))
        batch = self._distinct_batch
        table = np.empty((len(parameters.initial), batch.size))

        def compute_statistics(weights: DeviceArray) -> object:
            totals = np.pad(codes.sum_by_code(weights), ((0, 0), (0, batch.size - code_count)))
            return emission.compute_statistics(batch, totals)

        with suppress(DataError):  # The CPU engine raises the error with the right row number.
            emission.compute_log_densities(batch, table)
            return _DeviceEmission(codes.expand_table(table[:, :code_count]), compute_statistics)
        return None

    def _download_rows(self, recursions: DevicePass, *packed_arrays: DeviceArray) -> RowResults:
        layout = self._device.layout
        return recursions.log_likelihood, [copy_to_host(layout.unpack_rows(array)) for array in packed_arrays]
