"""Named sums of states, such as the level and the seasons of a structural model."""

from statistics import NormalDist

import numpy as np

from latentia.core.arrays import Floats
from latentia.core.validation import validate_level


class Decomposition:
    """A result with normal moments of a continuous state, which it sums by component."""

    def _get_state_moments(self) -> tuple[Floats, Floats]:
        raise NotImplementedError

    def get_state_groups(self) -> dict[str, list[int]]:
        """Return the indices of the states that each of `components` sums.

        Returns
        -------
        dict of str to list of int
            The model's `state_groups`, if it defines any, and otherwise one group per state.
        """
        model = vars(self)["model"]
        names = model.names or (f"x{i}" for i in range(self._get_state_moments()[0].shape[-1]))
        return getattr(model, "state_groups", None) or {name: [i] for i, name in enumerate(names)}

    @property
    def components(self) -> dict[str, Floats]:
        """The mean of each state, or of each component of a structural model, by name."""
        means = self._get_state_moments()[0]
        return {name: means[..., states].sum(axis=-1) for name, states in self.get_state_groups().items()}

    @property
    def component_sds(self) -> dict[str, Floats]:
        """The standard deviation of each of `components`."""
        covariances, sds = self._get_state_moments()[1], {}
        for name, states in self.get_state_groups().items():
            block = covariances[..., states, :][..., states]
            # Infinite covariances of opposite signs would sum to NaN.
            sds[name] = np.sqrt(np.maximum(np.where(np.isinf(block), np.inf, block).sum(axis=(-2, -1)), 0))
        return sds

    def compute_component_intervals(self, level: float = 0.95) -> dict[str, Floats]:
        """Compute a central normal interval for each of `components`.

        Parameters
        ----------
        level : float, default 0.95
            Coverage probability.

        Returns
        -------
        dict of str to ndarray of shape (2, rows)
            Lower and upper limits.
        """
        score, sds = NormalDist().inv_cdf((1 + validate_level(level)) / 2), self.component_sds
        return {name: mean + np.multiply.outer([-score, score], sds[name]) for name, mean in self.components.items()}
