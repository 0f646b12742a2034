"""Simulation of a switching vector autoregression."""

from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel


@kernel
def simulate_autoregression(
    affine: Floats, root: Floats, states: Ints, start_mask: Bools, inputs: Floats, origin: Floats, y: Floats
) -> None:
    """Transform standard normal samples into an autoregression, in place.

    Parameters
    ----------
    affine : ndarray, shape (K, D, p + 1)
        Coefficients of the lags, then of the inputs, then the offsets.
    root : ndarray, shape (K, D, D)
        Lower Cholesky factors of the covariances, or their diagonals with shape (K, D, 1).
    states, start_mask : ndarray, shape (rows,)
        State of each row, and whether it starts a sequence.
    inputs : ndarray, shape (rows, input_count)
        Exogenous inputs.
    origin : ndarray, shape (D,)
        Value of the rows before a sequence starts.
    y : ndarray, shape (rows, D)
        Standard normal samples on entry, observations on return.
    """
    column_count, p, position = y.shape[1], affine.shape[2] - 1, 0
    lag_term_count = p - inputs.shape[1]
    for t in range(len(y)):
        k, position = states[t], 0 if start_mask[t] else position + 1
        for d in range(column_count - 1, -1, -1):
            value = affine[k, d, p]
            first_column = d if root.shape[2] == 1 else 0
            for e in range(first_column, d + 1):
                value += root[k, d, e - first_column] * y[t, e]
            for j in range(lag_term_count):
                lag, column = j // column_count + 1, j % column_count
                value += affine[k, d, j] * (y[t - lag, column] if lag <= position else origin[column])
            for j in range(lag_term_count, p):
                value += affine[k, d, j] * inputs[t, j - lag_term_count]
            y[t, d] = value
