"""The base class of emissions that are composed of other emissions."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Self, override

import numpy as np

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.core.scratch import get_scratch
from latentia.data.batch import PackedBatch
from latentia.data.roles import InputLevels, Name
from latentia.emissions.base import Emission
from latentia.numerics.quantiles import invert_cdf
from latentia.parameters.constraints import VectorReader


class Wrapper[Statistics](Emission[Statistics]):
    """An emission whose inner emissions' parameters have dotted names, such as "emission.means".

    `get_constraints` covers only the wrapper's own parameters.
    """

    emission: Emission  # The inner emission, for wrappers that have exactly one.
    nesting_depth: int  # 1 if no inner emission is a wrapper.

    def get_wrapped_emissions(self) -> dict[str, Emission]:
        """Return the emissions directly inside this one.

        Returns
        -------
        dict
            Each emission, keyed by the prefix of its parameter names.
        """
        return {"emission": self.emission}

    def map_emissions(self, function: Callable[[Emission], Emission]) -> Self:
        """Replace each emission directly inside this one.

        Parameters
        ----------
        function : callable
            Maps an inner emission to its replacement.

        Returns
        -------
        Wrapper
        """
        return self._replace_inner([function(inner) for inner in self.get_wrapped_emissions().values()])

    def _replace_inner(self, emissions: Sequence[Emission]) -> Self:
        return self.replace_unchecked(emission=emissions[0])

    def _pair_inner(self, other: Self) -> list[tuple[Emission, Emission]]:
        return list(zip(self.get_wrapped_emissions().values(), other.get_wrapped_emissions().values(), strict=True))

    def _get_inner_states(self, states: Ints) -> Ints:
        """Return the states of the inner emissions that correspond to `states`."""
        return states

    def _get_inner_statistics(self, statistics: Statistics) -> list[object]:
        """Return the statistics of each wrapped emission, for `compute_gradient`."""
        raise NotImplementedError

    def _inherit_requirements(self) -> None:
        """Set the attributes that follow from the inner emissions. Constructors call this."""
        emissions = self.get_wrapped_emissions().values()
        self.input_names = tuple(dict.fromkeys(name for inner in emissions for name in inner.input_names))
        self.nesting_depth = 1 + max(inner.nesting_depth if isinstance(inner, Wrapper) else 0 for inner in emissions)
        self.max_lag = max(inner.max_lag for inner in emissions)
        self.discrete = all(inner.discrete for inner in emissions)
        self.has_components = type(self).has_components or any(inner.has_components for inner in emissions)

    def _get_scratch(self, *shape: int) -> Floats:
        """Return thread-local memory that no wrapper inside or outside this one uses."""
        return get_scratch(f"wrapper {self.nesting_depth}", *shape)

    def _search_quantile(self, batch: PackedBatch, level: float, brackets: Floats) -> Floats:
        """Invert each state's CDF between the extremes of `brackets`, shape (K, candidates, D, N or 1)."""

        def compute_state_cdf(state: int, x: Floats) -> Floats:
            return self.compute_cdf(batch, x)[state]

        low, high = brackets.min(axis=1), brackets.max(axis=1)
        return np.array([invert_cdf(partial(compute_state_cdf, k), level, low[k], high[k]) for k in range(len(low))])

    @override
    def get_input_levels(self) -> InputLevels:
        merged: dict[Name, tuple[Hashable, ...]] = {}
        numeric_names: set[Name] = set()
        for inner in self.get_wrapped_emissions().values():
            input_levels = inner.get_input_levels()
            numeric_names |= set(inner.input_names) - set(input_levels)
            merged |= {name: merged.get(name) or levels for name, levels in input_levels.items()}
        return frozendict({name: levels for name, levels in merged.items() if name not in numeric_names})

    @override
    def get_parameters(self) -> dict[str, Floats]:
        return self._get_own_parameters() | {
            f"{prefix}.{name}": value
            for prefix, inner in self.get_wrapped_emissions().items()
            for name, value in inner.get_parameters().items()
        }

    @override
    def get_parameter_names(self) -> list[str]:
        items = self.get_wrapped_emissions().items()
        return [
            *self._get_own_parameters(),
            *(f"{prefix}.{name}" for prefix, inner in items for name in inner.get_parameter_names()),
        ]

    @override
    def list_unset_parameters(self) -> list[str]:
        items = self.get_wrapped_emissions().items()
        inner_names = [f"{prefix}.{name}" for prefix, inner in items for name in inner.list_unset_parameters()]
        return super().list_unset_parameters() + inner_names

    @override
    def count_second_moments(self, column_count: int, lag_count: int) -> int:
        emissions = self.get_wrapped_emissions().values()
        return max(inner.count_second_moments(column_count, lag_count) for inner in emissions)

    @override
    def get_fixed_mask(self, name: str) -> Bools:
        if name in self.cached_constraints:
            return super().get_fixed_mask(name)
        for prefix, inner in self.get_wrapped_emissions().items():
            for inner_name in inner.get_parameter_names():
                if f"{prefix}.{inner_name}" == name:
                    return inner.get_fixed_mask(inner_name)
        raise KeyError(name)

    @override
    def fix_parameters(self, names: Iterable[str]) -> Self:
        names, emissions = set(names), []
        for prefix, inner in self.get_wrapped_emissions().items():
            inner_names = [name for name in inner.get_parameter_names() if f"{prefix}.{name}" in names]
            emissions.append(inner.fix_parameters(inner_names) if inner_names else inner)
        new = super().fix_parameters(names & self.cached_constraints.keys())
        return new._replace_inner(emissions)

    @override
    def copy_fixed_masks(self, other: Self) -> Self:
        new = super().copy_fixed_masks(other)
        return new._replace_inner([inner.copy_fixed_masks(source) for inner, source in self._pair_inner(other)])

    @override
    def with_state_count(self, state_count: int) -> Self:
        inner_count = len(self._get_inner_states(np.arange(state_count)))
        return super().with_state_count(state_count).map_emissions(lambda inner: inner.with_state_count(inner_count))

    @override
    def distinguishes_states(self) -> bool:
        emissions = self.get_wrapped_emissions().values()
        return super().distinguishes_states() or any(inner.distinguishes_states() for inner in emissions)

    @override
    def has_state_locations(self) -> bool:
        return any(inner.has_state_locations() for inner in self.get_wrapped_emissions().values())

    @override
    def reorder(self, order: Ints) -> Self:
        return super().reorder(order).map_emissions(lambda inner: inner.reorder(self._get_inner_states(order)))

    @override
    def compute_log_prior(self) -> float:
        return sum(inner.compute_log_prior() for inner in self.get_wrapped_emissions().values())

    @override
    def to_unconstrained(self, other: Self) -> Floats:
        inner_vectors = [inner.to_unconstrained(target) for inner, target in self._pair_inner(other)]
        return np.concatenate([super().to_unconstrained(other), *inner_vectors])

    @override
    def from_unconstrained(self, reader: VectorReader) -> Self:
        return super().from_unconstrained(reader).map_emissions(lambda inner: inner.from_unconstrained(reader))

    @override
    def compute_gradient(self, other: Self, statistics: Statistics) -> Floats:
        pairs = zip(self._pair_inner(other), self._get_inner_statistics(statistics), strict=True)
        inner_gradients = [inner.compute_gradient(target, part) for (inner, target), part in pairs]
        return np.concatenate([super().compute_gradient(other, statistics), *inner_gradients])

    @override
    def escape_boundary(self, before: Self) -> Self:
        pairs = self._pair_inner(before)
        emissions = [inner.escape_boundary(previous) for inner, previous in pairs]
        new = super().escape_boundary(before)
        is_unchanged = all(result is inner for result, (inner, _) in zip(emissions, pairs, strict=True))
        return new if is_unchanged else new._replace_inner(emissions)


def validate_emission(value: object, wrapper_name: str) -> Emission:
    """Validate the emission argument of a wrapper.

    Parameters
    ----------
    value : object
        Value received.
    wrapper_name : str
        Class name, for the error message.

    Returns
    -------
    Emission
    """
    if not isinstance(value, Emission):
        raise ModelError(f"{wrapper_name} wraps emissions such as lt.Gaussian() or lt.Gamma(); got {value!r}.")
    if value.state_lag:
        raise ModelError(t"{wrapper_name} cannot wrap {Option('form', 'mean')}, which depends on the earlier states.")
    return value
