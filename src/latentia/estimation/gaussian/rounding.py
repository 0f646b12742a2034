"""A floor on the observation variance of columns that are rounded more coarsely than they change.

Such a column consists of long constant runs. The unconstrained maximum treats them as almost exact measurements, and
its smoothed state follows the rounding steps with intervals that are far too narrow.
"""

from typing import override

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.core.messages import Message
from latentia.data.dataset import SequenceDataset
from latentia.emissions.resolution import detect_resolutions
from latentia.estimation.gaussian.initialization import SAMPLE_ROW_COUNT, iterate_differences
from latentia.models.continuous.gaussian import GaussianModel
from latentia.models.continuous.predefined import PredefinedModel
from latentia.parameters.reparameterization import Block, BlockReparameterization, Reparameterization
from latentia.parameters.semidefinite import PartlyFixedReparameterization


def compute_variance_floors(model: GaussianModel, dataset: SequenceDataset) -> dict[str, Floats]:
    """Compute the floor δ²/2π for each column of resolution δ whose mean squared change is below that.

    Below δ²/2π, a Gaussian density gives one grid cell a probability above 1.

    Parameters
    ----------
    model : GaussianModel
        Determines which parameter holds the observation variances.
    dataset : SequenceDataset
        Observed rows.

    Returns
    -------
    dict of str to ndarray
        The floor of that parameter by its key, or nothing if no column needs one.
    """
    sample = dataset.subsample(SAMPLE_ROW_COUNT)
    floors = np.zeros(len(dataset.columns))
    for index, (column, _, changes) in enumerate(iterate_differences(sample)):
        # Each nonzero change is at least δ, so only a column that rarely changes can qualify.
        if 0 < 2 * np.pi * np.count_nonzero(changes) < len(changes):
            floor = detect_resolutions(column[:, None])[0] ** 2 / (2 * np.pi)
            floors[index] = floor if np.mean(changes**2) < floor else 0
    if not floors.any():
        return {}
    if isinstance(model, PredefinedModel):
        return {"observation_variance": np.array(floors.min())}
    return {"observation_cov": np.diag(floors)}


def add_variance_floor(reparameterization: BlockReparameterization, floor: Floats) -> BlockReparameterization:
    """Add a floor to a variance or covariance, and apply its coordinates to the excess over the floor.

    Parameters
    ----------
    reparameterization : BlockReparameterization
        Coordinates of the parameter. Its partly fixed blocks get no floor.
    floor : ndarray
        Lower bound, with the parameter's shape.

    Returns
    -------
    BlockReparameterization
        Coordinates whose base value is raised by the floor.
    """
    base, blocks = reparameterization.base.copy(), []
    for entries, part in reparameterization.blocks:
        if isinstance(part, PartlyFixedReparameterization):
            blocks.append(Block(entries, part))
        else:
            base[entries] += floor[entries]
            blocks.append(Block(entries, _FlooredReparameterization(part, base[entries], floor[entries])))
    return BlockReparameterization(base, blocks)


class _FlooredReparameterization(Reparameterization):
    def __init__(self, excess: Reparameterization, base: Floats, floor: Floats) -> None:
        self.base, self.size = base, excess.size
        self._excess, self._floor = excess.move_origin(base - floor), floor

    @override
    def to_unconstrained(self, value: Floats) -> Floats:
        return self._excess.to_unconstrained(value - self._floor)

    @override
    def from_unconstrained(self, vector: Floats) -> Floats:
        return self._excess.from_unconstrained(vector) + self._floor

    @override
    def transform_gradient(self, vector: Floats, gradient: Floats) -> Floats:
        return self._excess.transform_gradient(vector, gradient)

    @override
    def move_origin(self, base: Floats) -> Reparameterization:
        return _FlooredReparameterization(self._excess, base, self._floor)

    @override
    def classify_coordinates(self) -> Ints:
        return self._excess.classify_coordinates()

    @override
    def get_pivot_indices(self) -> Ints:
        return self._excess.get_pivot_indices()

    @override
    def project_covariance(self, target: Floats) -> Floats:
        return self._excess.project_covariance(target - self._floor) + self._floor

    @override
    def describe_boundaries(self, name: str) -> list[Message]:
        if not self._excess.describe_boundaries(name):
            return []
        return [Message(t"{name:parameter} is at its lower limit, which is resolution²/2π for a rounded column")]
