"""Validation and storage of the coefficients of a family whose parameters are functions of inputs."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self, cast, override

import numpy as np
from numpy.typing import ArrayLike

from latentia.core.arrays import Bools, Floats, Ints
from latentia.core.errors import ModelError
from latentia.core.messages import Option
from latentia.data.dataset import SequenceDataset
from latentia.data.roles import InputLevels, Name
from latentia.emissions.base import Emission
from latentia.emissions.builtin_responses import create_response
from latentia.emissions.inputs import LevelsArgument, list_terms, parse_levels
from latentia.emissions.links import IDENTITY, LOG
from latentia.emissions.options import InputNames
from latentia.emissions.response import Response
from latentia.emissions.shapes import parse_coefficients
from latentia.parameters.constraints import REAL, Constraint
from latentia.parameters.fixed import parse_names
from latentia.parameters.group import Fixed, parse_input_names, parse_state_parameter
from latentia.parameters.tied import Tied, index_free_entries, parse_tied_names, validate_tied_value

COEFFICIENTS = "input_coefficients"


class LinearPredictors[Statistics](Emission[Statistics]):
    """link(parameter) = offset + coefficients · inputs, for each parameter of a family, state and column.

    A parameter's attribute is its value where the inputs are 0. That may round to a bound of its domain, so `offsets`
    is what is stored and saved. Other attributes, such as `trials`, are those of the family.

    Parameters
    ----------
    family : Emission
        The family, whose given parameters apply where the inputs are 0.
    inputs, exposure, tied, levels, offsets, input_coefficients
        As in `RegressionOptions`.
    fixed : str, iterable of str or mapping, optional
        Parameters, or masks of their entries, that fitting must not change.
    """

    def __init__(
        self,
        family: Emission,
        *,
        inputs: InputNames = None,
        exposure: Name | None = None,
        tied: Tied = None,
        levels: LevelsArgument = None,
        offsets: Mapping[str, ArrayLike] | None = None,
        input_coefficients: ArrayLike | Mapping[str, ArrayLike] | None = None,
        fixed: Fixed = None,
    ) -> None:
        if not isinstance(family, Emission) or not family.cached_constraints or family.max_lag:
            raise ModelError(t"{'family':parameter} must be one such as lt.Poisson(); got {family!r}.")
        if getattr(family, "prior", None) not in ("auto", None):
            raise ModelError(t"A {'prior':parameter} needs constant, untied parameters. Omit it or those options.")
        owner, tied_names = type(family).__name__, () if isinstance(tied, bool) else parse_names("tied", tied)
        self._named = (*(inputs if isinstance(inputs, Mapping) else ()), *map(str, tied_names))
        response = create_response(family, self._named)
        self.family = family.replace_unchecked(**dict.fromkeys(family.cached_constraints))
        names = list(response.links)
        by_parameter: Mapping[str, object] = _parse_mapping("inputs", inputs, names, owner)
        self._inputs = {name: parse_input_names(by_parameter.get(name)) for name in names}
        self._regressors = tuple(dict.fromkeys(name for each in self._inputs.values() for name in each))
        self.inputs = {k: v for k, v in self._inputs.items() if v} if isinstance(inputs, Mapping) else self._regressors
        if exposure is not None and not (isinstance(exposure, str | int) and response.links[names[0]] is LOG):
            raise ModelError(
                t"{'exposure':parameter} must name one input, and applies only to a positive mean or rate; "
                t"got {exposure!r} for {names[0]} of {owner}."
            )
        self.exposure, self.levels = exposure, parse_levels(levels, self._regressors)
        self._numeric_inputs = (*family.input_names, *(() if exposure is None else [exposure]))
        self.input_names = tuple(dict.fromkeys((*self._regressors, *self._numeric_inputs)))
        self.discrete, self.is_columnwise = family.discrete, not response.is_simplex
        self._slope_names = {
            name: f"{COEFFICIENTS}.{name}" if isinstance(inputs, Mapping) else COEFFICIENTS
            for name in names
            if self._inputs[name]
        }
        self.tied = parse_tied_names(tied, [*names, *self._slope_names.values()], owner)
        self._arrays = self._parse_arrays(response.read_values(family), offsets, input_coefficients)
        self._validate_column_counts()
        self.fixed = self._parse_fixed(fixed)

    def _parse_arrays(
        self,
        values: dict[str, Floats | None],
        offsets: Mapping[str, ArrayLike] | None,
        coefficients: ArrayLike | Mapping[str, ArrayLike] | None,
    ) -> dict[str, Floats | None]:
        """Return the offsets under the parameters' names, and the coefficients under theirs."""
        owner, links, arrays = type(self.family).__name__, self._response.links, {}
        given_offsets: Mapping[str, ArrayLike] = _parse_mapping("offsets", offsets, list(links), owner)
        given_slopes: Mapping[str, ArrayLike] = _parse_mapping(
            COEFFICIENTS, coefficients, list(self._slope_names), owner
        )
        for name, value in values.items():
            if value is None:
                arrays[name] = parse_state_parameter("offsets", given_offsets.get(name), REAL)
            elif name in given_offsets or not np.isfinite(predictor := links[name].to_predictor(value)).all():
                raise ModelError(
                    t"With inputs or tied, {name:parameter} must be strictly inside its domain, and given only once."
                )
            else:
                arrays[name] = predictor
            if slope_name := self._slope_names.get(name):
                term_count, is_tied = len(self.list_input_terms(slope_name)), slope_name in self.tied
                arrays[slope_name] = parse_coefficients(
                    COEFFICIENTS, given_slopes.get(name), input_count=term_count, is_tied=is_tied
                )
        for name in self.tied:
            validate_tied_value(name, arrays[name])
        return arrays

    def __getattr__(self, name: str) -> Any:  # The family determines the attributes, so a checker cannot know them.
        if name.startswith("_") or "family" not in vars(self):
            raise AttributeError(name)
        if name in self._arrays:
            array, link = self._arrays[name], self._response.links.get(name)
            return array if array is None or link is None else link.to_parameter(array)
        if name == COEFFICIENTS:
            slopes = {key: self._arrays[slope_name] for key, slope_name in self._slope_names.items()}
            return {key: value for key, value in slopes.items() if value is not None} or None
        if name in self.family.cached_constraints or isinstance(getattr(type(self.family), name, None), property):
            values = [getattr(self, key) for key in self._inputs]
            return (
                None if any(value is None for value in values) else getattr(self._response.create_family(values), name)
            )
        if name in self.family.get_arguments():
            return getattr(self.family, name)
        raise AttributeError(f"{type(self.family).__name__} with inputs or tied has no attribute {name!r}.")

    @property
    def offsets(self) -> dict[str, Floats] | None:
        """The link function of each parameter where the inputs are 0."""
        return {name: value for name in self._inputs if (value := self._arrays[name]) is not None} or None

    @cached_property
    def _response(self) -> Response:
        return create_response(self.family, self._named)

    @cached_property
    def _weights(self) -> Floats:
        """Each parameter's offset and then its coefficients, concatenated to shape (K, D, Q)."""
        return np.dstack(cast("list[Floats]", list(self._arrays.values())))

    @cached_property
    def _slices(self) -> list[slice]:
        """The entries of `_weights` that belong to each parameter."""
        widths = [1 + len(list_terms(names, self.levels)) for names in self._inputs.values()]
        return [slice(stop - width, stop) for width, stop in zip(widths, np.cumsum(widths).tolist(), strict=True)]

    @cached_property
    def _tied_mask(self) -> Bools:
        widths = [np.atleast_3d(cast(Floats, array)).shape[2] for array in self._arrays.values()]
        return np.repeat([name in self.tied for name in self._arrays], widths)

    @cached_property
    def _indices(self) -> Ints:
        """The index of each entry of `_weights` among the distinct free ones, or -1."""
        fixed_mask = np.dstack([self.get_fixed_mask(name) for name in self._arrays])
        fixed_mask[:, 0] |= self._response.is_simplex  # The reference outcome.
        return index_free_entries(fixed_mask, self._tied_mask)

    def _replace_weights(self, weights: Floats) -> Self:
        arrays: dict[str, Floats] = {}
        for name, columns in zip(self._inputs, self._slices, strict=True):
            arrays[name] = weights[:, :, columns.start]
            if name in self._slope_names:
                arrays[self._slope_names[name]] = weights[:, :, columns.start + 1 : columns.stop]
        new = self.replace_unchecked(_arrays=arrays)
        vars(new).update(_weights=weights, _slices=self._slices, _response=self._response)
        return new

    @property
    @override
    def n_columns(self) -> int | None:
        sizes = (array.shape[1] for array in self._arrays.values() if array is not None)
        return self.family.n_columns or next(sizes, None)

    @property
    @override
    def reads_characters(self) -> bool:
        return self.family.reads_characters

    @override
    def list_input_terms(self, name: str = COEFFICIENTS) -> list[str]:
        parameter = next(key for key, slope_name in self._slope_names.items() if slope_name == name)
        return list_terms(self._inputs[parameter], self.levels)

    @override
    def get_input_levels(self) -> InputLevels:
        known_names = [name for key, names in self._inputs.items() for name in names if self._has_slopes(key)]
        undecided = (name for name in self._regressors if name not in (*known_names, *self._numeric_inputs))
        return frozendict(dict.fromkeys(undecided, ()) | dict(self.levels))

    def _has_slopes(self, name: str) -> bool:
        return self._arrays[self._slope_names[name]] is not None

    @override
    def get_constraints(self) -> dict[str, Constraint]:
        links = self._response.links
        return {name: links.get(name, IDENTITY).constraint for name in self._arrays}

    @override
    def replace_unchecked(self, **changes: object) -> Self:
        if names := changes.keys() & self._arrays.keys():  # A parameter is stored on the scale of its link.
            links = self._response.links
            arrays = {name: links.get(name, IDENTITY).to_predictor(np.asarray(changes.pop(name))) for name in names}
            changes["_arrays"] = self._arrays | arrays
        return super().replace_unchecked(**changes)

    @override
    def get_arguments(self) -> dict[str, object]:
        return super().get_arguments() | {
            "inputs": self.inputs or None,
            "tied": self.tied or None,
            "levels": dict(self.levels) or None,
        }

    @override
    def __repr__(self) -> str:
        """Show the options as arguments of the family."""
        family, options = repr(self.family), super().__repr__().partition(f"family={self.family!r}")[2]
        return family[:-1] + (options.removeprefix(", ") if family.endswith("()") else options)

    @override
    def validate_data(self, dataset: SequenceDataset) -> None:
        self.family.validate_data(dataset)
        self._validate_data_width(dataset)
        structure = getattr(self.family, "structure", None)
        if structure and len(dataset.columns) > 1 and (structure != "diagonal" or len(self._inputs) > 2):
            raise ModelError(
                t"{Option('inputs')} on a scale parameter need independent columns. Use lt.Independent or, "
                t"except for StudentT, {Option('structure', 'diagonal')}."
            )

    @override
    def with_state_count(self, state_count: int) -> Self:
        def repeat_shared[T: (Floats, Bools)](name: str, array: T) -> T:
            return array.repeat(state_count, axis=0) if name in self.tied and len(array) == 1 else array

        arrays = {name: None if array is None else repeat_shared(name, array) for name, array in self._arrays.items()}
        fixed = self.fixed and {name: repeat_shared(name, mask) for name, mask in self.fixed.items()}
        return Emission.with_state_count(self.replace_unchecked(_arrays=arrays, fixed=fixed), state_count)

    @override
    def reorder(self, order: Ints) -> Self:
        arrays = {name: None if array is None else array[order] for name, array in self._arrays.items()}
        fixed = self.fixed and {name: mask[order] for name, mask in self.fixed.items()}
        return self.replace_unchecked(_arrays=arrays, fixed=fixed)

    @override
    def escape_boundary(self, previous: Self) -> Self:
        return self


def _parse_mapping[T](option: str, value: T | Mapping[str, T] | None, names: list[str], owner: str) -> Mapping[str, T]:
    """Convert an option to a mapping from parameter names. A value that is no mapping belongs to the first."""
    if value is None:
        return {}
    mapping = value if isinstance(value, Mapping) else {names[0] if names else "": value}
    if not set(mapping) <= set(names):
        expected = ", ".join(names) or "nothing without inputs"
        raise ModelError(t"{option:parameter} of {owner} can apply to {expected}; got {value!r}.")
    return mapping
