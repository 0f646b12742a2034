"""The extended and unscented Kalman filters and smoothers."""

import math
from collections.abc import Callable
from typing import NamedTuple, NoReturn, cast, override

import numpy as np

from latentia.backends.cpu.kalman.layout import GaussianStates
from latentia.backends.cpu.kalman.moment_propagation import (
    SIGNATURE,
    create_context,
    propagate_linearized,
    propagate_unscented,
)
from latentia.core.arrays import Ints
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array
from latentia.data.dataset import SequenceDataset
from latentia.inference.kalman.filter_pass import FilterPass, Propagator
from latentia.inference.kalman.method import GaussianMethod
from latentia.inference.systems import GaussianSystem, NonlinearSystem
from latentia.jit.decorators import compile_callback


class PropagationRule(NamedTuple):
    """How a Gaussian filter propagates a mean and a covariance square root through a function.

    Attributes
    ----------
    function : callable
        A function of `backends.cpu.kalman.moment_propagation`, or another with its `SIGNATURE`.
    needs_jacobian : bool
        Whether the model's functions are compiled with their Jacobians.
    extra_row_count : int
        Rows that `function` adds to the square root, beyond one for each state.
    constants : pair of float
        Passed to `function`. For sigma points: their distance in standard deviations, and the curvature weight.
    """

    function: Callable[..., int]
    needs_jacobian: bool
    extra_row_count: int = 0
    constants: tuple[float, float] = (0.0, 0.0)


class NonlinearMethod(GaussianMethod):
    """A Gaussian filter and smoother for nonlinear models. A subclass implements `create_rule`."""

    @override
    def create_pass(
        self,
        model: GaussianSystem,
        dataset: SequenceDataset,
        initial_states: GaussianStates | None = None,
        origins: Ints | None = None,
    ) -> FilterPass:
        n, d = model.get_dimensions(dataset)
        rule, system = self.create_rule(n), cast(NonlinearSystem, model)  # A linear model selects the Kalman filter.
        dynamics = system.compile_function("dynamics", dataset, rule.needs_jacobian)
        observation = system.compile_function("observation", dataset, rule.needs_jacobian)
        address, angle_flags = cast(int, compile_callback(rule.function, SIGNATURE).address), np.zeros(n + d)
        angle_flags[list(model.state_angles or ())] = 1
        angle_flags[n:][list(model.observation_angles or ())] = 1

        def raise_failure(row: int) -> NoReturn:
            (observation if observation.has_failed else dynamics).raise_stored_error(row)

        def create_propagator() -> Propagator:
            context = create_context([dynamics.handle, observation.handle], n, angle_flags, rule.constants)
            return Propagator(address, context, int(rule.extra_row_count), raise_failure)

        return FilterPass(model, dataset, initial_states, origins, create_propagator)

    def create_rule(self, state_count: int) -> PropagationRule:
        """Select how moments are propagated.

        Parameters
        ----------
        state_count : int
            Dimension of the state.

        Returns
        -------
        PropagationRule
        """
        raise NotImplementedError


class EKF(NonlinearMethod):
    """The extended Kalman filter and smoother, which linearize each function at the current mean.

    Examples
    --------
    >>> model = lt.NonlinearGaussian(lambda x: x, lambda x: x**2, 1.0, 1.0, initial_mean=1.0, initial_cov=1.0)
    >>> model.filter([2.0], method=lt.EKF()).means.round(2)
    array([[1.4]])
    """

    saved_type = "EKF"

    @override
    def create_rule(self, state_count: int) -> PropagationRule:
        return PropagationRule(propagate_linearized, needs_jacobian=True)


class UKF(NonlinearMethod):
    """The unscented Kalman filter and smoother, which propagate 2n + 1 sigma points through each function.

    Parameters
    ----------
    alpha : float, default 1
    kappa : float, default 0
        The sigma points lie alpha · √(n + kappa) standard deviations from the mean, for n states.
    beta : float, default 2
        Added to the central point's weight in the covariance. 2 is optimal for a Gaussian.

    Examples
    --------
    >>> model = lt.NonlinearGaussian(lambda x: x, lambda x: x**2, 1.0, 1.0, initial_mean=1.0, initial_cov=1.0)
    >>> model.predictive([2.0], method=lt.UKF()).means.round(2)
    array([[2.]])
    """

    saved_type = "UKF"

    def __init__(self, alpha: float = 1.0, beta: float = 2.0, kappa: float = 0.0) -> None:
        for name, value in {"alpha": alpha, "beta": beta, "kappa": kappa}.items():
            if to_finite_array(name, value).ndim:
                raise ModelError(t"{name:parameter} must be one number; got {value!r}.")
        self.alpha, self.beta, self.kappa = float(alpha), float(beta), float(kappa)
        if not self.alpha > 0:
            raise ModelError(t"{'alpha':parameter} must be above zero; got {alpha!r}.")

    @override
    def create_rule(self, state_count: int) -> PropagationRule:
        n = state_count
        squared_scale, margin = self.alpha**2 * (n + self.kappa), self.alpha**2 * self.kappa + n * self.beta
        if not squared_scale > 0:
            raise ModelError(t"{'kappa':parameter} is {self.kappa:g}, but with {n} states it must be above {-n}.")
        if margin < 0:
            raise ModelError(
                t"With {n} states, {self!r} can make a variance negative. Increase {'kappa':parameter} or beta until "
                t"alpha² · kappa + {n} · beta is at least 0."
            )
        constants = math.sqrt(squared_scale), (math.sqrt(margin / squared_scale) - 1) / n
        return PropagationRule(propagate_unscented, needs_jacobian=False, extra_row_count=n, constants=constants)
