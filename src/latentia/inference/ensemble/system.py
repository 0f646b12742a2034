"""A model's functions and noise, applied to a whole ensemble without forming anything of size states²."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple, Protocol, cast

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.inference.row_window import RowWindow
from latentia.inference.systems import GaussianSystem, NonlinearSystem, is_linear_system
from latentia.jit.functions.signatures import CallSignature, Function
from latentia.numerics.sparse import SparseMatrix, compress_matrix

_MAX_TRACED_STATES = 12  # A larger graph takes longer to compile than NumPy takes to run.
_MIN_COMPRESSED_ENTRIES = 4096
_VECTORIZATION_TOLERANCE = 1e-12

type EnsembleMap = Callable[[Floats, Floats, int], Floats]  # Takes the ensemble, the row's [t, dt, *u] and its number.


class EnsembleModel(GaussianSystem, Protocol):
    """A Gaussian model whose constructor arguments, such as `dynamics`, read back as attributes."""

    def get_column_count(self, dataset: SequenceDataset, /) -> int:
        """Return the dimension of the observation, or raise DataError if the model and the data disagree.

        Parameters
        ----------
        dataset : SequenceDataset

        Returns
        -------
        int
        """


class Noise(NamedTuple):
    """Gaussian noise with mean zero.

    Attributes
    ----------
    sds : ndarray of shape (m,)
        Marginal standard deviations.
    root : ndarray of shape (m, m), or None
        Upper triangular covariance square root. None if the entries are independent.
    """

    sds: Floats
    root: Floats | None

    def draw_samples(self, count: int, rng: np.random.Generator) -> Floats:
        """Draw from the distribution.

        Parameters
        ----------
        count : int
        rng : Generator

        Returns
        -------
        ndarray of shape (m, count)
        """
        draws = rng.standard_normal((len(self.sds), count))
        return self.sds[:, None] * draws if self.root is None else self.root.T @ draws


def _create_noise(root: Floats) -> Noise:
    if np.count_nonzero(root) == np.count_nonzero(root.diagonal()):
        return Noise(root.diagonal(), None)
    return Noise(np.linalg.norm(root, axis=0), root)


def _get_diagonal_noise(covariance: object) -> Noise | None:
    """Return the noise of a constant diagonal covariance, and None for any other argument."""
    if isinstance(covariance, SparseMatrix) or (
        isinstance(covariance, np.ndarray)
        and covariance.ndim == 2
        and np.count_nonzero(covariance) == np.count_nonzero(covariance.diagonal())
    ):
        return Noise(np.sqrt(covariance.diagonal()), None)
    return None


class EnsembleSystem:
    """Evaluates a model on ensembles.

    Parameters
    ----------
    model : EnsembleModel
    dataset : SequenceDataset
        Determines the numbers of inputs and of observed columns.
    """

    def __init__(self, model: EnsembleModel, dataset: SequenceDataset) -> None:
        model.require_values()
        self.model, self.state_count, self.column_count = model, model.n_states, model.get_column_count(dataset)
        self._noises = {name: _get_diagonal_noise(getattr(model, name)) for name in ("dynamics_cov", "observation_cov")}
        self._maps: dict[str, EnsembleMap] = {}
        if not is_linear_system(model):
            sizes = {"dynamics": self.state_count, "observation": self.column_count}
            self._maps = {name: self._create_map(name, size, dataset) for name, size in sizes.items()}

    def get_initial_distribution(self) -> tuple[Floats, Noise]:
        """Return the distribution of the state at row 0.

        Returns
        -------
        mean : ndarray of shape (states,)
        noise : Noise
        """
        if isinstance(covariance := vars(self.model).get("initial_cov"), SparseMatrix):
            return vars(self.model)["initial_mean"], Noise(np.sqrt(covariance.diagonal()), None)
        mean, root, diffuse_mask = self.model.get_initial_state()
        if diffuse_mask.any():
            raise ModelError(
                t"An ensemble cannot start diffuse. Give initial_mean and a finite {'initial_cov':parameter}."
            )
        return mean, _create_noise(root)

    def get_noise(self, name: str, window: RowWindow, row: int) -> Noise:
        """Return one row's noise.

        Parameters
        ----------
        name : {"dynamics_cov", "observation_cov"}
        window : RowWindow
        row : int
            Index in the window.

        Returns
        -------
        Noise
        """
        if noise := self._noises[name]:
            return noise
        roots = self.model.evaluate_matrix(name, window)
        return _create_noise(roots[row % len(roots)])

    def apply_function(self, name: str, ensemble: Floats, window: RowWindow, row: int) -> Floats:
        """Apply the dynamics or the observation function to each member, without noise.

        Parameters
        ----------
        name : {"dynamics", "observation"}
        ensemble : ndarray of shape (states, members)
        window : RowWindow
        row : int
            Index in the window.

        Returns
        -------
        ndarray of shape (states or columns, members)
            A new array.
        """
        if not is_linear_system(self.model):
            return self._maps[name](ensemble, window.arguments[row], window.get_row_number(row))
        system = self.model.evaluate_matrices(window)
        matrices, offsets = getattr(system, name), getattr(system, f"{name}_offsets")
        return np.asarray(matrices[row % len(matrices)] @ ensemble + offsets[row % len(offsets), :, None])

    def find_observed_states(self, window: RowWindow) -> Ints | None:
        """Find the state that each column observes.

        Parameters
        ----------
        window : RowWindow
            Its first row supplies the arguments of a function.

        Returns
        -------
        ndarray of shape (columns,), or None
            None unless each row of a constant matrix has one nonzero entry, or a function returns entries of the state.
        """
        observation = vars(self.model)["observation"]
        if callable(observation) and not is_linear_system(self.model):
            # Distinct values that no arithmetic on one of them is likely to turn into another.
            probe = np.sort(np.random.default_rng(0).uniform(1, 2, self.state_count))
            values = self.apply_function("observation", probe[:, None].repeat(2, axis=1), window, 0)[:, 0]
            indices = np.minimum(probe.searchsorted(values), self.state_count - 1)
            return indices if (probe[indices] == values).all() else None
        if callable(observation) or len(observation.shape) > 2:
            return None
        matrix = compress_matrix(observation).compressed
        return matrix.indices.astype(np.int64) if (np.diff(matrix.indptr) == 1).all() else None

    def _create_map(self, name: str, output_size: int, dataset: SequenceDataset) -> EnsembleMap:
        if not callable(function := getattr(self.model, name)):
            if function.shape != (output_size, self.state_count):
                raise ModelError(
                    t"{name:parameter} has shape {function.shape}, but it must be {(output_size, self.state_count)}."
                )
            is_sparse = isinstance(function, SparseMatrix) or (
                function.size > max(_MIN_COMPRESSED_ENTRIES, 10 * np.count_nonzero(function))
            )
            matrix = compress_matrix(function).compressed if is_sparse else function
            return lambda ensemble, *_: np.asarray(matrix @ ensemble)
        if max(self.state_count, output_size) <= _MAX_TRACED_STATES:
            adapter = cast(NonlinearSystem, self.model).compile_function(name, dataset)
            if not isinstance(adapter.code, str):
                return lambda ensemble, row, number: adapter(row, ensemble, number=number)
        arguments = (("x", "x", 0, self.state_count),)
        call = CallSignature(name, arguments, output_size, len(dataset.input_names), dataset.dt is not None)
        return _NumPyMap(call, function, self.model.params)


class _NumPyMap:
    """Calls a function on the whole ensemble if that agrees with calling it on one member, and else on each member.

    The comparison is repeated on every row, with another member, because a function written for one state can accept
    a matrix and silently mix its members, as `np.roll` without an axis does.
    """

    def __init__(self, call: CallSignature, function: Function, params: object) -> None:
        self._call, self._function, self._params = call, function, params
        self._parameters = call.bind_parameters(function, params is not None)
        self._member_axes = [0, 1]  # The layouts that have not failed yet.
        self._requires_matrix = False

    @np.errstate(all="ignore")
    def __call__(self, ensemble: Floats, row: Floats, number: int) -> Floats:
        index = int(row[0]) % ensemble.shape[1]
        expected = self._evaluate_member(ensemble[:, index], row, number)
        result: Floats | None = None
        if ensemble.shape[1] == 1:
            result = expected[:, None]
        while result is None and self._member_axes:
            result = self._evaluate_ensemble(ensemble, row, index, expected)
            self._member_axes = self._member_axes[result is None :]
        if result is None:
            result = np.column_stack([self._evaluate_member(member, row, number) for member in ensemble.T])
        if not np.isfinite(result).all():
            raise ModelError(
                t"{self._call.name:parameter} returned a value that is not finite at row {number:row}. If the ensemble "
                t"has diverged, use more members, a narrower localization or less inflation."
            )
        return result

    def _call_function(self, x: Floats, row: Floats) -> Floats:
        def read_array(source: str, start: int, size: int) -> Floats:
            return (x if source == "x" else row[start : start + size]).copy()

        keywords = {"t": int(row[0]), "dt": float(row[1]), "params": self._params}
        return np.asarray(self._call.call_function(self._function, self._parameters, read_array, **keywords), float)

    def _evaluate_ensemble(self, ensemble: Floats, row: Floats, index: int, expected: Floats) -> Floats | None:
        with suppress(Exception):  # An error that is not due to the layout is raised again for a single member.
            is_transposed = self._member_axes[0] == 0
            result = self._call_function(ensemble.T, row).T if is_transposed else self._call_function(ensemble, row)
            tolerances = _VECTORIZATION_TOLERANCE * abs(result).max(axis=1)
            if (
                result.shape == (len(expected), ensemble.shape[1])
                and (abs(result[:, index] - expected) <= tolerances).all()
            ):
                return np.ascontiguousarray(result)
        return None

    def _evaluate_member(self, x: Floats, row: Floats, number: int) -> Floats:
        try:
            result = self._call_function(x[None] if self._requires_matrix else x, row).ravel()
        except Exception as error:
            if not self._requires_matrix:
                self._requires_matrix = True
                with suppress(Exception):
                    return self._evaluate_member(x, row, number)
            error.add_note(f"This was raised by the {self._call.name} function at row {number}.")
            raise
        if len(result) != self._call.output_count:
            raise ModelError(
                t"{self._call.name:parameter} returned {len(result)} values at row {number:row}, but it must return "
                t"{self._call.output_count}."
            )
        return result
