"""The arrays that the Kalman kernels exchange, for n states and d observed columns."""

from collections.abc import Callable
from typing import NamedTuple

from latentia.core.arrays import Array, Floats, Ints

SUCCESS, IMPOSSIBLE, OVERFLOW, FUNCTION_FAILED, RECORDS_FULL = range(5)

# The rows of `Workspace.means`.
JOINT_MEAN, JOINT_OFFSET, STATE_MEAN, OBSERVATION_OFFSET = range(4)


class GaussianStates(NamedTuple):
    """A Gaussian state for each sequence, given its diffuse coefficients if it has any."""

    means: Floats  # (·, n)
    roots: Floats  # (·, n, n), upper triangular covariance square roots.
    coefficient_counts: Ints  # (·,)
    coefficients: Floats  # (·, n, 4n + 3), as `diffuse.store_coefficients` packs them; (·, 0, 0) if there are none.

    def map_arrays(self, function: Callable[[Array], Array]) -> GaussianStates:
        """Apply a function to each of the four arrays.

        Parameters
        ----------
        function : callable

        Returns
        -------
        GaussianStates
        """
        return GaussianStates._make(map(function, self))


class PropagatorHandle(NamedTuple):
    """A compiled rule for propagating a Gaussian through a nonlinear model's two functions.

    `address` is a C function, ``int64 f(void* context, int64 stage, double* row, double* mean, double* root,
    double* out)``, which returns 0 on success. Stage 0 is the dynamics, with m = n results, and stage 1 the
    observation, with m = d. `out` is zeros of shape (1 + n + extra_row_count, m). It receives the mean of the result,
    the image of each row of `root`, and a covariance square root of the linearization error.
    """

    address: int
    context: int
    extra_row_count: int
    row_arguments: Floats  # Each row's [t, dt, *u].


class Outputs(NamedTuple):
    """What to store for each row, flattened. An array with no rows is not requested."""

    log_densities: Floats  # (rows, 1)
    means: Floats  # Filtered.
    covariances: Floats
    predicted: Floats  # The means of the observations and then the states, given the rows before.
    predicted_observations: Floats  # Covariances.
    predicted_states: Floats
    smoother_factors: Floats  # 3n + 2 rows of n: the mean and root of x; the mean, slopes and noise root of the last z.
    record_index: Ints  # (rows, 3): a row's offset in `records`, and its coefficient counts before and after it.
    records: Floats  # (1, capacity): what `diffuse_output.record_row` adds to the smoother factors.


class Workspace(NamedTuple):
    """Scratch memory, zeroed except for `tolerances`. The first five arrays share one padded width."""

    joint: Floats  # The factor of the joint Gaussian. Between rows it holds the state's root, from [d, d] on.
    noise: Floats  # What `joint` starts from on each row of a linear model.
    maps: Floats  # n rows take the last state to the joint, and n more take the present state there.
    means: Floats
    tolerances: Floats  # One row of pivot tolerances, for `triangularize`. Initially -1.
    root: Floats  # (n, n)
    moments: Floats  # One long row, where a nonlinear model returns its propagated moments.


class DiffuseWorkspace(NamedTuple):
    """Zeroed memory for the diffuse coefficients (see `diffuse`). The arrays are empty if there are none."""

    loadings: Floats  # (2n + 1, ·): for each coefficient, for each source z, and for the mean.
    information: Floats  # (2n + 2, 2n + 2): n rows and one to insert; then a copy of those to solve with.
    magnitudes: Floats  # The size of the terms in each loading on the observations. Shaped like `solution`.
    solution: Floats  # (n + 3, ·), as wide as `loadings`. The last row stays zero.
