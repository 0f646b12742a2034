"""Identification of exchangeable states by sorting each draw.

The chains themselves are unconstrained. An order constraint can cut a mode into distant parts, and a chain that
rejected violations would stay in one of them.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from latentia.core.arrays import Floats, Ints
from latentia.estimation.posterior.space import ParameterSpace
from latentia.estimation.posterior.values import replace_parameters
from latentia.models.hmm import HMM

type Draws = dict[str, Floats]  # Each has shape (chains, draws, ...).

_SAMPLE_SIZE = 500
# A separation is the mean gap between neighbors over its standard deviation. It is 1.3 if they overlap entirely.
_CLEAR_SEPARATION, _MIN_SEPARATION, _MIN_SEPARATION_GAIN = 4.0, 2.0, 1.25
_MAX_CONFUSED_FRACTION, _MAX_DISORDERED_FRACTION = 0.005, 0.02


class _Key(NamedTuple):
    """One entry of each state's value of a parameter."""

    name: str
    state_shape: tuple[int, ...]  # The shape of the value, with the states along its first axis.
    entry: tuple[int, ...]

    def select_values(self, values: Mapping[str, Floats]) -> Floats:
        """Return the entry in each draw, with shape (draws, states)."""
        return values[self.name].reshape(-1, *self.state_shape).T[self.entry[::-1]].T


def sort_states[M: HMM](
    space: ParameterSpace[M], log_density: Callable[[Floats], float], draws: Draws, is_labeled: bool
) -> tuple[Draws, list[str]]:
    """Find the exchangeable states, and sort them by the first entry of the emission's parameters that separates them.

    Parameters
    ----------
    space : ParameterSpace
        The coordinates. The estimate in `space.model` sets the order.
    log_density : callable
        The log posterior density of the coordinates.
    draws : dict of str to ndarray
        The draws of each free parameter.
    is_labeled : bool
        Whether the user's starting values gave the states their order. If not, a first mean or rate always increases.

    Returns
    -------
    tuple of (dict, list of str)
        The sorted draws, and a sentence for the summary if any states are exchangeable.
    """
    model, shape = space.model, next(iter(draws.values())).shape[:2]
    flat = {name: value.reshape(-1, *value.shape[2:]) for name, value in draws.items()}
    typical = replace_parameters(model, {name: value.mean(axis=0) / 2 + value[-1] / 2 for name, value in flat.items()})
    if not any(name.startswith("emission.") for name in draws):
        return draws, []
    state_sets = _find_exchangeable_states(space, log_density, typical)
    sample = {name: value[:: len(value) // _SAMPLE_SIZE + 1] for name, value in flat.items()}
    keys = [
        key
        for key in _list_keys(model, draws)
        if all(len(set(key.select_values(sample)[-1, states])) == len(states) for states in state_sets)
    ]
    if not (state_sets and keys):
        return draws, []
    entries = np.stack([key.select_values(sample) for key in keys], axis=-1)
    index = _select_key(entries, state_sets)
    key, reference = keys[index], keys[index].select_values(model.get_parameters())[0]
    if is_labeled or index or not key.name.endswith(("means", "rates")):
        state_sets = [states[reference[states].argsort(kind="stable")] for states in state_sets]
    orders, values = np.tile(np.arange(model.n_states), (math.prod(shape), 1)), key.select_values(flat)
    for states in state_sets:
        orders[:, states] = states[values[:, states].argsort(axis=1)]
    if _find_modal_fraction(orders) < 1 - _MAX_DISORDERED_FRACTION and _has_stable_labels(entries, state_sets):
        return draws, ["No single entry separates the states, but no chain confused them, so they are as in lt.fit."]
    flat = _permute_draws(typical, flat, orders)
    listing = " and ".join(" < ".join(map(str, states)) for states in state_sets)
    entry = f"{key.name}[{', '.join(['state', *map(str, key.entry)])}]"
    note = f"In every draw, the exchangeable states are in the order {listing} of {entry}."
    return {name: value.reshape(draws[name].shape) for name, value in flat.items()}, [note]


def _list_keys(model: HMM, draws: Draws) -> list[_Key]:
    """List the entries of the emission's free parameters. Those of a wrapped emission precede the wrapper's."""
    keys = []
    for name in sorted(draws, key=lambda name: -name.count(".emission.")):
        if name.startswith("emission."):
            length, *shape = draws[name].shape[2:]
            if length > model.n_states:  # The components of each state's mixture are consecutive.
                shape.insert(0, length // model.n_states)
            keys += [_Key(name, (model.n_states, *shape), entry) for entry in np.ndindex(*shape)]
    return keys


def _find_exchangeable_states[M: HMM](
    space: ParameterSpace[M], log_density: Callable[[Floats], float], model: M
) -> list[Ints]:
    """Return the sets of two or more states that can be swapped without changing the posterior density of `model`."""
    expected_density = log_density(space.to_vector(model))

    def is_exchangeable(first: int, second: int) -> bool:
        order = np.arange(model.n_states)
        order[[first, second]] = second, first
        vector = space.to_vector(swapped := model.reorder(order))
        actual = replace_parameters(space.model, space.to_values(vector)[0]).get_parameters()
        return all(
            np.allclose(actual[name], value, rtol=1e-8, atol=0) for name, value in swapped.get_parameters().items()
        ) and math.isclose(log_density(vector), expected_density, rel_tol=1e-11, abs_tol=1e-6)

    state_sets: list[list[int]] = []
    for state in range(model.n_states if math.isfinite(expected_density) else 0):
        if states := next((each for each in state_sets if is_exchangeable(each[0], state)), None):
            states.append(state)
        else:
            state_sets.append([state])
    return [np.array(states) for states in state_sets if len(states) > 1]


def _select_key(entries: Floats, state_sets: list[Ints]) -> int:
    """Select the first entry that separates all states clearly, or else one that is clearly better than the first."""
    gaps = np.concatenate([np.diff(np.sort(entries[:, states], axis=1), axis=1) for states in state_sets], axis=1)
    separations = np.minimum(gaps.mean(axis=0) / gaps.std(axis=0), _CLEAR_SEPARATION).mean(axis=0)
    threshold = min(max(_MIN_SEPARATION, _MIN_SEPARATION_GAIN * separations[0]), _CLEAR_SEPARATION)
    return int(separations.argmax()) if separations.max() >= threshold else 0


def _find_modal_fraction(orders: Ints) -> float:
    return float(np.unique(orders, axis=0, return_counts=True)[1].max() / len(orders))


def _has_stable_labels(entries: Floats, state_sets: list[Ints]) -> bool:
    """Test whether each state is nearest to its own mean in nearly every draw."""
    for states in state_sets:
        scores = entries[:, states] / entries[:, states].std(axis=0).mean(axis=0)
        distances = np.stack([((scores - center) ** 2).sum(axis=2) for center in scores.mean(axis=0)], axis=2)
        if (distances.argmin(axis=2) != np.arange(len(states))).any(axis=1).mean() > _MAX_CONFUSED_FRACTION:
            return False
    return True


def _permute_draws(typical: HMM, draws: Draws, orders: Ints) -> Draws:
    """Apply `HMM.reorder` to each draw. Its effect on `typical`, whose entries are distinct, shows where each moves."""
    result, values = {name: value.copy() for name, value in draws.items()}, typical.get_parameters()
    distinct_orders, labels = np.unique(orders, axis=0, return_inverse=True)
    for label, order in enumerate(distinct_orders):
        moved, mask = typical.reorder(order).get_parameters(), labels == label
        for name, value in draws.items():
            sources = np.empty(values[name].size, int)
            sources[moved[name].argsort(axis=None, stable=True)] = values[name].argsort(axis=None, stable=True)
            result[name][mask] = value[mask].reshape(-1, len(sources))[:, sources].reshape(-1, *value.shape[1:])
    return result
