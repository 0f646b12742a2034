"""The objective of a switching linear model: its filter's likelihood, maximized by Newton's method.

EM is not used, because Kim's smoother is approximate and its updates stop short of this likelihood's maximum.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import cast, override

import numpy as np
lazy from scipy.optimize import linear_sum_assignment

from latentia.core.arrays import DataSource, Floats, Ints
from latentia.core.diagnostics import Diagnostic
from latentia.core.errors import DataError, ModelError
from latentia.core.messages import Message, Option
from latentia.data.dataset import SequenceDataset
from latentia.estimation.gaussian.boundaries import find_boundary_step
from latentia.estimation.gaussian.free_parameters import FreeParameters, select_parameters
from latentia.estimation.gaussian.newton import compute_newton_step
from latentia.estimation.objective import AnyObjective, SearchableObjective
from latentia.inference.switching.results import NormalMixture
from latentia.models.continuous.linear import LinearGaussian
from latentia.models.continuous.switching import SwitchingLinear
from latentia.parameters.group import create_vector_reader
from latentia.parameters.reparameterization import LOGARITHM, UNBOUNDED
from latentia.transitions.markov import Markov

_MAX_COORDINATES = 200  # An update evaluates the likelihood about half the square of this many times.
_STAY_PROBABILITY = 0.9
_START_VARIANCE_RATIO = 1e6  # Of a learned start to the states of the data, so that it also suits distant sequences.
_COLLAPSED_VARIANCE_RATIO = 1e-10  # Of a branch's predicted variance to the typical one of the mixture.

type ObjectiveFactory = Callable[[LinearGaussian, DataSource, None], AnyObjective]


class SwitchingObjective(SearchableObjective[SwitchingLinear, float]):
    """The approximate log-likelihood of a switching model, which is also its only statistic.

    Parameters
    ----------
    model : SwitchingLinear
        Model to fit. Its values are the starting point.
    data : array_like, dataframe, path or Data
        Observed sequences.
    learn : sequence of str or None
        The regimes' parameters to estimate. The Markov chain is estimated unless its `fixed` says otherwise.
    create_objective : callable
        Creates the objective of one regime, whose first start supplies the values that it lacks.
    """

    has_single_start = True  # Starting values for unset parameters are chosen by their likelihood.

    def __init__(
        self, model: SwitchingLinear, data: DataSource, learn: Sequence[str] | None, create_objective: ObjectiveFactory
    ) -> None:
        self.dataset = dataset = model.prepare_data(data)
        self.scored_row_count = int((~np.isnan(dataset.to_floats())).any(axis=1).sum())
        if not self.scored_row_count:
            raise DataError("Every value is missing, so there is nothing to learn from.")
        self.e_step_cost = (
            len(dataset) * len(model.regimes) ** 2 * (100 + (model.n_states + len(dataset.columns)) ** 3 / 10)
        )
        self._tied_keys, keys_by_regime = model.tied or (), _select_regime_parameters(model, learn)
        model = self._fill_unset_parameters(model.replace_unchecked(roles=dataset.roles), create_objective)
        self._parameters = [
            FreeParameters(regime, [key for key in keys if not (k and key in self._tied_keys)], dataset)
            for k, (regime, keys) in enumerate(zip(model.regimes, keys_by_regime, strict=True))
        ]
        self._start = self._replace_regimes(model, [cast(LinearGaussian, each.start) for each in self._parameters])
        _validate_size(len(self._classify_coordinates(self._start)))

    def _fill_unset_parameters(self, model: SwitchingLinear, create_objective: ObjectiveFactory) -> SwitchingLinear:
        """Return the most likely of several starting models, in which later regimes have more noise."""
        count = len(model.regimes)
        matrix = _STAY_PROBABILITY * np.eye(count) + (1 - _STAY_PROBABILITY) / count
        transitions = model.transitions.initialize_from_data(self.dataset, count).initialize_from_matrix(matrix)
        initial = model.initial
        if initial.list_unset_parameters():
            initial = initial.replace_unchecked(probs=np.full(count, 1 / count))
        _validate_size(len(transitions.to_unconstrained(transitions)))
        estimates = [_estimate_unset_values(regime, self.dataset, create_objective) for regime in model.regimes]
        completed = [regime.with_values(values) for regime, values in zip(model.regimes, estimates, strict=True)]
        model = _fill_initial_state(model.with_chain(transitions, initial), completed, self.dataset)
        if not any(estimates):
            return model

        def create_candidate(state_scale: float, state_ratio: float, observation_ratio: float) -> SwitchingLinear:
            regimes = []
            for k, (regime, values) in enumerate(zip(completed, estimates, strict=True)):
                exponent = k / max(count - 1, 1) - 0.5
                scales = state_scale * state_ratio**exponent, observation_ratio**exponent
                noise_keys = [key for key in values if "variance" in key or key.endswith("_cov")]
                scaled = {key: values[key] * scales[key.startswith("obs")] for key in noise_keys}
                regimes.append(regime.with_values(scaled))
            return self._replace_regimes(model, regimes)

        candidates = product((1, 1e-1, 1e-2, 1e-4, 1e-6), (2, 30, 1000), (1.2, 30))
        return max((create_candidate(*scales) for scales in candidates), key=self._evaluate_trial)

    def _replace_regimes(self, model: SwitchingLinear, regimes: Sequence[LinearGaussian]) -> SwitchingLinear:
        """Return the model with other regimes, of which the first supplies the tied values."""
        if self._tied_keys:
            values = regimes[0].get_learnable_parameters()
            tied = {key: cast(Floats, values[key]) for key in self._tied_keys}
            regimes = [regimes[0], *(regime.with_values(tied) for regime in regimes[1:])]
        return model.replace_unchecked(regimes=tuple(regimes))

    def _classify_coordinates(self, model: SwitchingLinear) -> Ints:
        initial, transitions = model.initial, model.transitions
        chain_size = len(initial.to_unconstrained(initial)) + len(transitions.to_unconstrained(transitions))
        pairs = zip(self._parameters, model.regimes, strict=True)
        kinds = (parameters.get_reparameterization(regime).kinds for parameters, regime in pairs if parameters.size)
        return np.concatenate([np.full(chain_size, UNBOUNDED), *kinds])

    @override
    def to_unconstrained(self, base: SwitchingLinear, model: SwitchingLinear) -> Floats:
        vectors = [base.initial.to_unconstrained(model.initial), base.transitions.to_unconstrained(model.transitions)]
        for parameters, origin, regime in zip(self._parameters, base.regimes, model.regimes, strict=True):
            if parameters.size:
                vectors.append(
                    parameters.get_reparameterization(origin).to_unconstrained(parameters.get_values(regime))
                )
        return np.concatenate(vectors)

    @override
    def from_unconstrained(self, base: SwitchingLinear, vector: Floats) -> SwitchingLinear:
        read = create_vector_reader(vector)
        initial, transitions = base.initial.from_unconstrained(read), base.transitions.from_unconstrained(read)
        regimes = [
            # A finite difference leaves most regimes unchanged, and those keep their factorized matrices.
            parameters.apply_step(regime, step) if (step := read(parameters.size)).any() else regime
            for parameters, regime in zip(self._parameters, base.regimes, strict=True)
        ]
        return self._replace_regimes(base.with_chain(transitions, initial), regimes)

    @override
    def compute_log_likelihood(self, model: SwitchingLinear) -> float:
        return model.resolve_method(None).log_likelihood(model, self.dataset)

    @override
    def compute_log_prior(self, model: SwitchingLinear) -> float:
        return model.initial.compute_log_prior() + model.transitions.compute_log_prior()

    def _evaluate_trial(self, model: SwitchingLinear, step: Floats | None = None) -> float:
        """Return the log posterior after a step, or -inf outside the domain of the model or of its functions."""
        try:
            with np.errstate(all="ignore"):
                trial = model if step is None else self.from_unconstrained(model, step)
                return self.compute_log_likelihood(trial) + self.compute_log_prior(trial)
        except ValueError, ArithmeticError:
            return -np.inf

    @override
    def run_e_step(self, model: SwitchingLinear) -> tuple[float, float]:
        if (log_likelihood := self.compute_log_likelihood(model)) == -np.inf:
            model.filter(self.dataset)  # Raises the error that names the impossible row.
        return log_likelihood, log_likelihood

    @override
    def run_m_step(self, model: SwitchingLinear, statistics: float) -> SwitchingLinear:
        evaluate, current = partial(self._evaluate_trial, model), statistics + self.compute_log_prior(model)
        step = compute_newton_step(evaluate, current, self._classify_coordinates(model), self.scored_row_count)[0]
        return self.from_unconstrained(model, step)

    @override
    def escape_boundary(self, model: SwitchingLinear, statistics: float) -> SwitchingLinear | None:
        evaluate = partial(self._evaluate_trial, model)
        step = find_boundary_step(evaluate, self._evaluate_trial(model), self._classify_coordinates(model))
        return None if step is None else self.from_unconstrained(model, step)

    @override
    def generate_starts(self, rng: np.random.Generator) -> Iterator[SwitchingLinear]:
        yield self._start
        step_sizes = np.where(self._classify_coordinates(self._start) == LOGARITHM, 2, 0.3)
        while True:
            steps = (scale * rng.standard_normal(len(step_sizes)) * step_sizes for scale in (1, 0.3, 0.1))
            step = next((step for step in steps if self._evaluate_trial(self._start, step) > -np.inf), 0 * step_sizes)
            yield self.from_unconstrained(self._start, step)

    @override
    def finalize_model(self, model: SwitchingLinear) -> SwitchingLinear:
        # Interchangeable regimes can trade places during the search, which would give each the other's name.
        pairs = list(zip(self._parameters, model.regimes, strict=True))
        keys = [key for key in self._parameters[0].get_values(model.regimes[0]) if key not in self._tied_keys]
        values = {key: cast(Floats, model.regimes[0].get_learnable_parameters()[key]) for key in keys}
        if not keys or type(chain := model.transitions) is not Markov:
            return model
        if any(value is not None for value in (chain.fixed, chain.prior, model.initial.fixed, model.initial.prior)):
            return model
        if any(
            set(keys) - set(each.get_values(regime)) or regime.with_values(values) != pairs[0][1]
            for each, regime in pairs
        ):
            return model
        starts, estimates = (_rank_regimes(each, keys) for each in (self._start, model))
        order = linear_sum_assignment(((starts[:, None] - estimates) ** 2).sum(axis=2))[1]
        if (order == np.arange(len(order))).all():
            return model
        reordered = model.with_chain(model.transitions.reorder(order), model.initial.reorder(order))
        return reordered.replace_unchecked(regimes=tuple(model.regimes[k] for k in order))

    @override
    def list_diagnostics(self, model: SwitchingLinear, statistics: float) -> list[Diagnostic]:
        prediction, diagnostics = model.predictive(self.dataset), []
        mixture = cast(NormalMixture, prediction.distribution)
        variances = mixture.component_covariances.diagonal(axis1=2, axis2=3)[mixture.weights > 0]
        if (variances < _COLLAPSED_VARIANCE_RATIO * np.median(prediction.variances, axis=0)).any():
            text = Message(
                t"A regime predicts some rows with almost no variance, which makes the likelihood unbounded. Share the "
                t"observation noise with {Option('tied')}, or keep it constant with {Option('fixed')}."
            )
            diagnostics.append(Diagnostic(text, degenerate=True))
        for k in np.flatnonzero(cast(Floats, prediction.probs).sum(axis=0) < 0.5):
            diagnostics.append(Diagnostic(Message(f"Regime {k} is almost never used. Fewer may fit equally well.")))
        return diagnostics


def _rank_regimes(model: SwitchingLinear, keys: Sequence[str]) -> Floats:
    """Return each regime's rank in each entry of some parameters, with shape (regimes, entries)."""
    parameters = [regime.get_learnable_parameters() for regime in model.regimes]
    values = np.array([np.concatenate([np.ravel(cast(Floats, each[key])) for key in keys]) for each in parameters])
    return np.sign(values[:, None] - values).sum(axis=1)


def _validate_size(size: int) -> None:
    if size > _MAX_COORDINATES:
        raise ModelError(
            t"A switching model can have up to {_MAX_COORDINATES} free parameters; got at least {size:,}. Fix some "
            t"with {Option('fixed')}, share some with {Option('tied')}, or choose fewer with {Option('learn')}."
        )


def _estimate_unset_values(
    regime: LinearGaussian, dataset: SequenceDataset, create_objective: ObjectiveFactory
) -> dict[str, Floats]:
    if not (keys := [key for key, value in regime.get_learnable_parameters().items() if value is None]):
        return {}
    start = next(create_objective(regime, dataset, None).generate_starts(np.random.default_rng(0)))
    return {key: start.get_learnable_parameters()[key] for key in keys}


def _fill_initial_state(
    model: SwitchingLinear, regimes: Sequence[LinearGaussian], dataset: SequenceDataset
) -> SwitchingLinear:
    """Replace a diffuse start, which cannot be mixed, by a proper one that is far wider than the data's states."""
    if model.initial_mean is not None or model.initial_cov is not None:
        return model
    for regime in regimes:
        mean, root, diffuse_mask = regime.get_initial_state()
        if diffuse_mask.any():
            smoothed = regime.smooth(dataset)
            variances = smoothed.covariances.diagonal(axis1=1, axis2=2)
            if not (is_determined := np.isfinite(variances).all(axis=1)).any():
                raise DataError(
                    t"The data leaves part of the state unknown. Use more rows, or pass {Option('initial_cov')}."
                )
            means, variances = smoothed.means[is_determined], variances[is_determined]
            wide = _START_VARIANCE_RATIO * (means.var(axis=0) + variances.mean(axis=0))
            proper = (root.T @ root) * np.outer(~diffuse_mask, ~diffuse_mask)
            return model.replace_unchecked(
                initial_mean=np.where(diffuse_mask, means.mean(axis=0), mean),
                initial_cov=proper + np.diag(wide * diffuse_mask),
            )
    return model


def _select_regime_parameters(model: SwitchingLinear, learn: Sequence[str] | None) -> list[list[str]]:
    """Apply `select_parameters` to each regime. A name that some regimes have is ignored by the others."""
    if learn is None:
        return [select_parameters(regime, None) for regime in model.regimes]
    names = [name for name in ([learn] if isinstance(learn, str) else learn) if name not in ("transitions", "initial")]
    known = [
        {
            *regime.get_parameter_keys(),
            *regime.get_learnable_parameters(),
            *([] if regime.params is None else ["params"]),
        }
        for regime in model.regimes
    ]
    return [
        select_parameters(regime, [name for name in names if name in own or not any(name in each for each in known)])
        for regime, own in zip(model.regimes, known, strict=True)
    ]
