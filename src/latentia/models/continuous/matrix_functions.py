"""The matrix functions of the predefined models. Unlike a user's function, each is stored in a saved file."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Floats
from latentia.core.validation import to_finite_array


@dataclass(frozen=True, eq=False)
class VectorizedFunction:
    """A matrix function that takes its arguments for many rows at once and returns a stack."""

    def __post_init__(self) -> None:
        # A saved file holds lists.
        vars(self).update(
            {key: to_finite_array(key, value) for key, value in vars(self).items() if type(value) is list}
        )

    def get_arguments(self) -> dict[str, object]:
        """Return the constructor arguments that recreate this function.

        Returns
        -------
        dict
        """
        return dict(vars(self))


@dataclass(frozen=True, eq=False)
class MonomialMatrix(VectorizedFunction):
    """A matrix whose entries are `coefficients * dt ** powers`.

    Attributes
    ----------
    coefficients, powers : ndarray of shape (states, states)
    """

    saved_type = "MonomialMatrix"

    coefficients: Floats
    powers: Floats

    def __call__(self, dt: ArrayLike) -> Floats:
        if isinstance(dt, float):
            return self.coefficients * np.power(dt, self.powers)
        monomials = np.asarray(dt, float)[..., None] ** np.arange(self.powers.max() + 1)
        return self.coefficients * monomials[..., self.powers.astype(int)]


@dataclass(frozen=True)
class TurnMatrix(VectorizedFunction):
    """The dynamics of a position and a velocity in the plane that turn at a constant rate.

    Attributes
    ----------
    turn_rate : float
        In radians per unit of time.
    """

    saved_type = "TurnMatrix"

    turn_rate: float

    def __call__(self, dt: ArrayLike) -> Floats:
        steps = np.asarray(dt, float)
        angle, zero = self.turn_rate * steps, 0 * steps
        along, across = steps * np.sinc(angle / np.pi), steps * angle / 2 * np.sinc(angle / (2 * np.pi)) ** 2
        cosine, sine = np.cos(angle), np.sin(angle)
        rows = [
            [zero + 1, zero, along, -across], [zero, zero + 1, across, along],
            [zero, zero, cosine, -sine], [zero, zero, sine, cosine],
        ]  # fmt: skip
        return np.ascontiguousarray(np.moveaxis(np.array(rows), (0, 1), (-2, -1)))


@dataclass(frozen=True, eq=False)
class RegressionObservation(VectorizedFunction):
    """An observation row of constant loadings followed by the inputs.

    Attributes
    ----------
    loadings : ndarray of shape (states - inputs,)
    """

    saved_type = "RegressionObservation"

    loadings: Floats

    def __call__(self, u: ArrayLike) -> Floats:
        inputs = np.asarray(u, float)
        if inputs.ndim == 1:
            return np.concatenate([self.loadings, inputs])[None]
        loadings = np.broadcast_to(self.loadings, (*inputs.shape[:-1], len(self.loadings)))
        return np.concatenate([loadings, inputs], axis=-1)[..., None, :]


@dataclass(frozen=True, eq=False)
class RegressionOffset(VectorizedFunction):
    """An observation offset that is linear in the inputs.

    Attributes
    ----------
    coefficients : ndarray of shape (inputs,)
    """

    saved_type = "RegressionOffset"

    coefficients: Floats

    def __call__(self, u: ArrayLike) -> Floats:
        return np.asarray(u, float) @ self.coefficients[:, None]
