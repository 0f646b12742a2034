"""The base class of emissions with a probability vector per state."""

from typing import Self, override

from numpy.typing import ArrayLike

from latentia.core.arrays import Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.validation import to_finite_array
from latentia.emissions.base import Emission
from latentia.parameters.constraints import SIMPLEX, Constraint
from latentia.parameters.priors import Dirichlet, estimate_probabilities


class SimplexEmission[Statistics](Emission[Statistics]):
    """Probabilities of shape (K, outcomes) whose rows sum to one. A prior of that shape differs between states."""

    prior: Dirichlet | None
    is_columnwise = False
    _simplex_name = "probs"

    def _set_probabilities(self, value: ArrayLike | None, outcome_label: str, outcome_count: int | None) -> None:
        name, probs = self._simplex_name, None
        if value is not None:
            probs = to_finite_array(name, value)
            if probs.ndim != 2 or outcome_count not in (None, probs.shape[1]):
                expected = outcome_label if outcome_count is None else f"{outcome_count} {outcome_label}"
                raise ModelError(t"{name:parameter} has shape {probs.shape}, but it must be (states, {expected}).")
            probs = SIMPLEX.validate_value(name, probs)
        setattr(self, name, probs)

    def _estimate_probabilities(self, counts: Floats) -> Floats:
        name = self._simplex_name
        return estimate_probabilities(counts, self.prior, getattr(self, name), self.get_fixed_mask(name))

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {self._simplex_name: SIMPLEX}

    @override
    def compute_log_prior(self) -> float:
        log_prior = self.prior.log_density(getattr(self, self._simplex_name)) if self.prior else 0.0
        return super().compute_log_prior() + log_prior

    @override
    def distinguishes_states(self) -> bool:
        return super().distinguishes_states() or (self.prior is not None and self.prior.concentration.ndim == 2)

    @override
    def reorder(self, order: Ints) -> Self:
        reordered = super().reorder(order)
        if self.prior and self.prior.concentration.ndim == 2:
            return reordered.replace_unchecked(prior=Dirichlet(self.prior.concentration[order]))
        return reordered
