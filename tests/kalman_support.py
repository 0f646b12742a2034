"""Random linear models, and the dense joint Gaussian that their filters must agree with."""

import numpy as np
from scipy import linalg, stats

import latentia as lt


def draw_covariance(rng, *shape):
    root = rng.normal(size=(*shape, shape[-1]))
    return root @ root.mT / shape[-1] + 0.1 * np.eye(shape[-1])


def draw_linear_model(rng, n, d, rows=None, inputs=0, **changes):
    """Draw a linear model. With `rows`, every matrix has a time axis."""
    time_shape = () if rows is None else (rows,)
    arguments = {
        "dynamics": rng.normal(size=(*time_shape, n, n)) * 0.7 / n**0.5,
        "observation": rng.normal(size=(*time_shape, d, n)),
        "dynamics_cov": draw_covariance(rng, *time_shape, n),
        "observation_cov": draw_covariance(rng, *time_shape, d),
        "initial_mean": rng.normal(size=n),
        "initial_cov": draw_covariance(rng, n),
        "control": rng.normal(size=(*time_shape, n, inputs)) if inputs else None,
        "dynamics_offset": rng.normal(size=(*time_shape, n)),
        "observation_offset": rng.normal(size=(*time_shape, d)),
    }
    return lt.LinearGaussian(**arguments | changes)


def add_missing_values(rng, y, fraction=0.25):
    return np.where(rng.random(y.shape) < fraction, np.nan, y)


class DenseReference:
    """All states and observations of one sequence as one Gaussian vector."""

    def __init__(self, model, y, u=None):
        (rows, d), n = y.shape, model.n_states

        def broadcast_matrix(name, *shape):
            return np.broadcast_to(0.0 if (value := getattr(model, name)) is None else value, (rows, *shape))

        offsets = broadcast_matrix("dynamics_offset", n).copy()
        if u is not None:
            offsets += np.einsum("tik,tk->ti", broadcast_matrix("control", n, u.shape[1]), u)
        offsets[0] = model.initial_mean
        difference_matrix = np.eye(rows * n)
        difference_matrix[n:, : (rows - 1) * n] -= linalg.block_diag(*broadcast_matrix("dynamics", n, n)[1:])
        propagation_matrix, h = (
            np.linalg.inv(difference_matrix),
            linalg.block_diag(*broadcast_matrix("observation", d, n)),
        )
        self.x = propagation_matrix @ offsets.ravel()
        self.xx = (
            propagation_matrix
            @ linalg.block_diag(model.initial_cov, *broadcast_matrix("dynamics_cov", n, n)[1:])
            @ propagation_matrix.T
        )
        self.y, self.xy = h @ self.x + broadcast_matrix("observation_offset", d).ravel(), self.xx @ h.T
        self.yy = h @ self.xy + linalg.block_diag(*broadcast_matrix("observation_cov", d, d))
        self.values, self.n, self.d = y.ravel(), n, d

    def _get_observed_indices(self, rows):
        return np.flatnonzero(~np.isnan(self.values[: rows * self.d]))

    def _condition_on_rows(self, rows, mean, marginal, cross):
        observed = self._get_observed_indices(rows)
        gain = np.linalg.solve(self.yy[np.ix_(observed, observed)], cross[:, observed].T).T
        return mean + gain @ (self.values - self.y)[observed], marginal - gain @ cross[:, observed].T

    def states(self, rows):
        """Return the mean (T, n) and covariance (T, n, T, n) of all states, given the first rows."""
        mean, cov = self._condition_on_rows(rows, self.x, self.xx, self.xy)
        return mean.reshape(-1, self.n), cov.reshape(2 * (len(mean) // self.n, self.n))

    def observations(self, rows):
        mean, cov = self._condition_on_rows(rows, self.y, self.yy, self.yy)
        return mean.reshape(-1, self.d), cov.reshape(2 * (len(mean) // self.d, self.d))

    def log_likelihood(self):
        observed = self._get_observed_indices(len(self.values))
        return stats.multivariate_normal(self.y[observed], self.yy[np.ix_(observed, observed)]).logpdf(
            self.values[observed]
        )


def assert_close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
