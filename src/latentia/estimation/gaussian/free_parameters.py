"""The parameters that one fit estimates, as an unconstrained vector around any model of that fit."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from latentia.core.arrays import Bools, Floats
from latentia.core.errors import ModelError
from latentia.data.dataset import SequenceDataset
from latentia.estimation.gaussian.rounding import add_variance_floor, compute_variance_floors
from latentia.inference.row_window import RowWindow
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.matrices import AXES, NOISE_NAMES
from latentia.models.continuous.parameterized import ParameterizedModel
from latentia.models.continuous.params import convert_params_to_dict
from latentia.parameters.constraints import Constraint
from latentia.parameters.reparameterization import BlockReparameterization, JointReparameterization


def select_parameters(model: ParameterizedModel, learn: Sequence[str] | None) -> list[str]:
    """Resolve the `learn` argument of `lt.fit`.

    Parameters
    ----------
    model : ParameterizedModel
        Model to fit.
    learn : str, sequence of str or None
        Names of matrices and `params`. Defaults to the noise covariances and all `params`.

    Returns
    -------
    list of str
        Keys of the named parameters and of all unset ones, in the model's order.
    """
    values, params_keys = model.get_learnable_parameters(), set(convert_params_to_dict(model.params))
    requested_keys = {*NOISE_NAMES, *params_keys} if learn is None else set()
    for name in [learn] if isinstance(learn, str) else () if learn is None else learn:
        key = str(name).removeprefix("params.")
        if key not in values and not (key == "params" and params_keys):
            raise ModelError(
                t'{"learn":parameter}= names "{key}", but this model can learn only: {", ".join(values) or "nothing"}. '
                t"A matrix needs a constant array as its starting value; a function is learned through params."
            )
        requested_keys |= {key} if key in values else params_keys
    return [key for key, value in values.items() if key in requested_keys or value is None]


class FreeParameters:
    """The coordinates of a fit. Their units and structure come from the starting model and do not change.

    Parameters
    ----------
    model : GaussianModel
        Starting model, with all values set.
    keys : sequence of str
        Parameters to estimate.
    dataset : SequenceDataset
        Observed rows, which determine the units of matrix entries and any variance floors.

    Attributes
    ----------
    start : GaussianModel
        `model`, with its variances raised by their floors.
    constraints : dict of str to Constraint
        The result of `get_constraints`.
    fixed_masks : dict of str to ndarray of bool
        Fixed entries of each parameter that has a free one.
    floors : dict of str to ndarray
        Lower bounds of the variances of rounded columns.
    slices : dict of str to slice
        Position of each of those parameters in the vector.
    size : int
        Number of coordinates.
    units : ndarray of shape (size,)
        Change in the parameter per unit of each linear coordinate, and NaN for the other coordinates.
    is_linear : ndarray of bool, shape (size,)
        Coordinates of unconstrained entries.
    """

    def __init__(self, model: GaussianModel, keys: Sequence[str], dataset: SequenceDataset) -> None:
        values, self.constraints = model.get_parameters(), model.get_constraints()
        self.fixed_masks: dict[str, Bools] = {}
        parts, linear_units = {}, {}
        for name, key in model.get_parameter_keys().items():
            if key not in keys or (fixed_mask := np.array(model.get_fixed_mask(name))).all():
                continue
            constraint = self.constraints[name]
            if type(constraint) is Constraint:
                if key in AXES:
                    constraint = Constraint(_estimate_matrix_units(model, key, dataset))
                linear_units[key] = np.broadcast_to(constraint.unit, fixed_mask.shape)[~fixed_mask]
            self.fixed_masks[key] = fixed_mask
            parts[key] = constraint.create_reparameterization(values[name], fixed_mask)
        self.floors = compute_variance_floors(model, dataset)
        for key, floor in self.floors.items():
            if isinstance(part := parts.get(key), BlockReparameterization):
                parts[key] = add_variance_floor(part, floor)
                model = model.with_values({key: parts[key].base})

        reparameterization = JointReparameterization(parts)
        self.start, self.slices, self.size = model, reparameterization.slices, reparameterization.size
        self.units = np.full(self.size, np.nan)
        for key, units in linear_units.items():
            self.units[self.slices[key]] = units
        self.is_linear = ~np.isnan(self.units)
        self._latest = model, reparameterization

    def get_reparameterization(self, base: GaussianModel) -> JointReparameterization:
        """Return the coordinates around a model.

        Parameters
        ----------
        base : GaussianModel
            Model at the zero vector.

        Returns
        -------
        JointReparameterization
            Coordinates by parameter key. The latest is cached, since optimizers take many steps from one base.
        """
        model, reparameterization = self._latest
        if model is not base:
            reparameterization = reparameterization.move_origin(self.get_values(base))
            self._latest = base, reparameterization
        return reparameterization

    def get_values(self, model: GaussianModel) -> dict[str, Floats]:
        """Return the current values of the estimated parameters.

        Parameters
        ----------
        model : GaussianModel
            A model of this fit.

        Returns
        -------
        dict of str to ndarray
            Values by key.
        """
        values = model.get_learnable_parameters()
        return {key: np.asarray(values[key]) for key in self.fixed_masks}

    def gather_linear_entries(self, arrays: Mapping[str, Floats]) -> Floats:
        """Arrange one number per entry of the unconstrained parameters as a vector.

        Parameters
        ----------
        arrays : mapping of str to ndarray
            Arrays with the shapes of those parameters, by key.

        Returns
        -------
        ndarray of shape (size,)
            The free entries at their coordinates, and NaN at the other coordinates.
        """
        vector = np.full(self.size, np.nan)
        for key, coordinates in self.slices.items():
            if self.is_linear[coordinates].any():
                vector[coordinates] = arrays[key][~self.fixed_masks[key]]
        return vector

    def apply_step[M: GaussianModel](self, base: M, step: Floats) -> M:
        """Move a model by a vector.

        Parameters
        ----------
        base : GaussianModel
            Model at the zero vector.
        step : ndarray of shape (size,)
            Coordinates around `base`.

        Returns
        -------
        GaussianModel
            The model at `step`.
        """
        return base.with_values(self.get_reparameterization(base).from_unconstrained(step))


def _estimate_matrix_units(model: GaussianModel, key: str, dataset: SequenceDataset) -> Floats:
    """Return a typical change in each entry of a matrix: the scale of its output over the scale of its input."""
    window = RowWindow.from_start(dataset, 1000)
    state_sd, column_sd = (
        np.sqrt((model.evaluate_matrix(name, window) ** 2).sum(axis=1).mean(axis=0)) for name in NOISE_NAMES
    )
    input_scales = np.ones(1) if window.rows.inputs is None else abs(window.rows.inputs).mean(axis=0)
    scales = {"n": state_sd, "d": column_sd, "k": input_scales}
    row_scales, *column_scales = (np.where(scales[axis] > 0, scales[axis], 1) for axis in AXES[key])
    return cast(Floats, row_scales[:, None] / column_scales[0] if column_scales else row_scales)
