"""Groups of columns that are independent given the state, each with its own emission."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import Any, Self, override

import numpy as np

from latentia.core.arrays import Array, Bools, Floats, Ints
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import ModelError
from latentia.data.batch import PackedBatch
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import Name
from latentia.emissions.adapters import select_batch_columns, select_dataset_columns
from latentia.emissions.base import Emission
from latentia.emissions.wrapper import Wrapper, validate_emission
from latentia.parameters.constraints import Constraint

type ColumnKey = Name | tuple[Name, ...]


class Independent(Wrapper[tuple[object, ...]]):
    """A product of emissions over disjoint groups of columns. Indexing by key returns an inner emission.

    Parameters
    ----------
    emissions : mapping or list
        A mapping from a column name, or a tuple of names, to its emission; only those columns are read. Or a list
        of emissions that take the columns in order: one each, unless an emission's parameter values span more.

    Examples
    --------
    >>> emission = lt.Independent({"step": lt.Gamma(), "angle": lt.VonMises()})
    >>> emission["step"]
    Gamma()
    """

    saved_type = "Independent"

    column_ranges: tuple[tuple[int, int], ...]  # The start and stop column of each inner emission.

    def __init__(
        self, emissions: Mapping[Any, Emission] | Sequence[Emission] | Sequence[tuple[ColumnKey, Emission]]
    ) -> None:
        if not isinstance(emissions, Mapping | list | tuple) or not emissions:
            raise ModelError(
                f'Independent takes a dict such as {{"step": lt.Gamma()}}, or a list of emissions; got {emissions!r}.'
            )
        items: list[Any] = list(emissions.items() if isinstance(emissions, Mapping) else emissions)
        self._has_names = all(isinstance(item, list | tuple) and len(item) == 2 for item in items)
        keys, values = zip(*(items if self._has_names else enumerate(items)), strict=True)
        self._keys: tuple[ColumnKey, ...] = tuple(tuple(key) if isinstance(key, list) else key for key in keys)
        self._parts = tuple(validate_emission(value, "Independent") for value in values)
        widths = [inner.n_columns or len(inner.column_names or [0]) for inner in self._parts]
        if self._has_names:
            groups = [key if isinstance(key, tuple) else (key,) for key in self._keys]
            self.column_names = names = tuple(name for group in groups for name in group)
            if not (all(groups) and all(isinstance(name, str | int) for name in names)) or len(set(names)) < len(names):
                raise ModelError(f"The keys of Independent must name columns, each once; got {self._keys}.")
            for key, group, inner in zip(self._keys, groups, self._parts, strict=True):
                if inner.n_columns not in (None, len(group)):
                    raise ModelError(
                        f"The emission for {key!r} describes {inner.n_columns} column(s); expected {len(group)}."
                    )
            widths = [len(group) for group in groups]
        self.column_ranges = tuple(pairwise(accumulate(widths, initial=0)))
        self.is_columnwise = all(inner.is_columnwise for inner in self._parts)
        self._inherit_requirements()
        self.fixed = None

    @property
    def emissions(self) -> Mapping[ColumnKey, Emission] | tuple[Emission, ...]:
        """The inner emissions, by name or in order."""
        return MappingProxyType(dict(zip(self._keys, self._parts, strict=True))) if self._has_names else self._parts

    def __getitem__(self, key: Any) -> Any:  # The family differs by key, so a checker cannot know the result's type.
        return self.emissions[key]

    def get_column_emission(self, column: int) -> tuple[Emission, int]:
        """Find the inner emission that describes a column.

        Parameters
        ----------
        column : int
            Column index.

        Returns
        -------
        emission : Emission
        index : int
            Index of the column within that emission.
        """
        return next(
            (inner, column - columns.start) for inner, columns in self._iterate_slices() if column < columns.stop
        )

    def _iterate_slices(self) -> Iterator[tuple[Emission, slice]]:
        return zip(self._parts, (slice(*bounds) for bounds in self.column_ranges), strict=True)

    def _iterate_views(self, batch: PackedBatch) -> Iterator[tuple[Emission, PackedBatch]]:
        views = (batch.get_cached(select_batch_columns, *bounds) for bounds in self.column_ranges)
        return zip(self._parts, views, strict=True)

    @property
    @override
    def n_columns(self) -> int:
        return self.column_ranges[-1][1]

    @override
    def get_arguments(self) -> dict[str, object]:
        if not self._has_names:
            return {"emissions": list(self._parts)}
        items = list(zip(self._keys, self._parts, strict=True))
        has_tuple_keys = any(isinstance(key, tuple) for key in self._keys)  # A JSON key cannot be a tuple.
        return {"emissions": items if has_tuple_keys else dict(items)}

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        return {}

    @override
    def get_wrapped_emissions(self) -> dict[str, Emission]:
        prefixes = (",".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in self._keys)
        return dict(zip(prefixes, self._parts, strict=True))

    @override
    def _replace_inner(self, emissions: Sequence[Emission]) -> Self:
        return self.replace_unchecked(_parts=tuple(emissions))

    @override
    def validate_data(self, dataset: SequenceDataset) -> None:
        self._validate_data_width(dataset)
        for inner, columns in self._iterate_slices():
            inner.validate_data(select_dataset_columns(dataset, columns))

    @override
    def initialize_from_data(self, dataset: SequenceDataset, state_count: int) -> Self:
        return self._replace_inner(
            [
                inner.initialize_from_data(select_dataset_columns(dataset, columns), state_count)
                for inner, columns in self._iterate_slices()
            ]
        )

    @override
    def get_scored_mask(self, batch: PackedBatch) -> Bools:
        return np.any([inner.get_scored_mask(view) for inner, view in self._iterate_views(batch)], axis=0)

    @override
    def compute_log_densities(self, batch: PackedBatch, out: Floats) -> None:
        (first, first_view), *others = self._iterate_views(batch)
        first.compute_log_densities(first_view, out)
        scratch = self._get_scratch(*out.shape)
        for inner, view in others:
            inner.compute_log_densities(view, scratch)
            out += scratch

    @override
    def compute_statistics(self, batch: PackedBatch, weights: Floats) -> tuple[object, ...]:
        return tuple(inner.compute_statistics(view, weights) for inner, view in self._iterate_views(batch))

    @override
    def _get_inner_statistics(self, statistics: tuple[object, ...]) -> list[object]:
        return list(statistics)

    @override
    def update_parameters(self, statistics: tuple[object, ...]) -> Self:
        pairs = zip(self._parts, statistics, strict=True)
        return self._replace_inner([inner.update_parameters(inner_statistics) for inner, inner_statistics in pairs])

    @override
    def fit_weighted(self, batch: PackedBatch, weights: Floats, rng: np.random.Generator) -> Self:
        return self._replace_inner(
            [inner.fit_weighted(view, weights, rng) for inner, view in self._iterate_views(batch)]
        )

    @override
    def extract_features(self, batch: PackedBatch) -> Floats:
        return np.concatenate([inner.extract_features(view) for inner, view in self._iterate_views(batch)])

    @override
    def compute_sort_key(self, batch: PackedBatch) -> Floats:
        inner, view = next(self._iterate_views(batch))
        return inner.compute_sort_key(view)

    @override
    def list_diagnostics(
        self, statistics: tuple[object, ...], self_transition_probs: Floats, state_names: list[str]
    ) -> list[Diagnostic]:
        return [
            diagnostic
            for inner, inner_statistics in zip(self._parts, statistics, strict=True)
            for diagnostic in inner.list_diagnostics(inner_statistics, self_transition_probs, state_names)
        ]

    @override
    def encode_observations(self, batch: PackedBatch) -> Floats:
        return np.concatenate([inner.encode_observations(view) for inner, view in self._iterate_views(batch)])

    @override
    def decode_observations(self, encoded: Floats) -> Array:
        blocks = [inner.decode_observations(encoded[:, columns]) for inner, columns in self._iterate_slices()]
        return _concatenate_observations(blocks)

    @override
    def compute_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        means, blocks = zip(*(inner.compute_moments(view) for inner, view in self._iterate_views(batch)), strict=True)
        row_count = max(block.shape[3] for block in blocks)
        covariances = np.zeros((len(means[0]), self.n_columns, self.n_columns, row_count))
        for (start, stop), block in zip(self.column_ranges, blocks, strict=True):
            covariances[:, start:stop, start:stop] = block
        return _concatenate_columns(means), covariances

    @override
    def compute_marginal_moments(self, batch: PackedBatch) -> tuple[Floats, Floats]:
        moments = [inner.compute_marginal_moments(view) for inner, view in self._iterate_views(batch)]
        means, variances = zip(*moments, strict=True)
        return _concatenate_columns(means), _concatenate_columns(variances)

    @override
    def compute_row_resultants(self, batch: PackedBatch, state_count: int) -> Array:
        parts = [inner.compute_row_resultants(view, state_count) for inner, view in self._iterate_views(batch)]
        row_count = max(part.shape[2] for part in parts)
        return np.concatenate([np.broadcast_to(part, (*part.shape[:2], row_count)) for part in parts], axis=1)

    @override
    def compute_resultants(self, state_count: int) -> Array:
        return np.concatenate([inner.compute_resultants(state_count) for inner in self._parts], axis=1)

    @override
    def compute_cdf(self, batch: PackedBatch, x: Floats, upper: bool = False) -> Floats:
        pairs = zip(self._iterate_views(batch), self.column_ranges, strict=True)
        return _concatenate_columns(
            [inner.compute_cdf(view, x[slice(*bounds)], upper) for (inner, view), bounds in pairs]
        )

    @override
    def compute_quantile(self, batch: PackedBatch, level: float) -> Floats:
        return _concatenate_columns([inner.compute_quantile(view, level) for inner, view in self._iterate_views(batch)])

    @override
    def sample_batch(self, batch: PackedBatch, states: Ints, rng: np.random.Generator) -> Floats:
        return np.concatenate([inner.sample_batch(view, states, rng) for inner, view in self._iterate_views(batch)])

    @override
    def sample_sequences(self, states: Ints, dataset: SequenceDataset, rng: np.random.Generator) -> Array:
        return _concatenate_observations([inner.sample_sequences(states, dataset, rng) for inner in self._parts])


def _concatenate_columns(arrays: Sequence[Floats]) -> Floats:
    """Concatenate arrays of shape (K, columns, N or 1) along the columns."""
    row_count = max(array.shape[2] for array in arrays)
    return np.concatenate([np.broadcast_to(array, (*array.shape[:2], row_count)) for array in arrays], axis=1)


def _concatenate_observations(arrays: list[Array]) -> Array:
    """Concatenate arrays of shape (rows, columns) without converting numbers to text."""
    has_text = any(array.dtype.kind not in "iuf" for array in arrays)
    return np.concatenate([array.astype(object) for array in arrays] if has_text else arrays, axis=1)
