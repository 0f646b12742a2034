"""An HMM in each peer, at that peer's fastest settings.

Each `prepare_*` function takes `HMMParameters`, observations (an array, or a list of sequences) and an operation, and
returns the call to time. "em" makes `UPDATE_COUNT` updates and returns the initial log-likelihood, "score" returns the
log-likelihood, "decode" the Viterbi path and "smooth" the state probabilities.
"""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np

UPDATE_COUNT = 10


@dataclass(frozen=True)
class HMMParameters:
    """`emission` maps latentia's parameter names for the emission class `family` to their arrays."""

    family: str
    column_count: int
    initial_probs: np.ndarray
    transition_matrix: np.ndarray
    emission: dict[str, np.ndarray]

    @property
    def state_count(self):
        return len(self.initial_probs)


def build_hmmlearn_model(parameters, **options):
    from hmmlearn import hmm

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    emission, options = parameters.emission, {"implementation": "scaling", "init_params": ""} | options
    if parameters.family == "Poisson":
        peer = hmm.PoissonHMM(parameters.state_count, **options)
        peer.lambdas_ = emission["rates"].copy()
    elif parameters.family == "Categorical":
        peer = hmm.CategoricalHMM(parameters.state_count, **options)
        peer.emissionprob_ = emission["probs"].copy()
    else:
        is_scalar = parameters.column_count == 1  # Then "diag" is the same model as "full", and faster.
        peer = hmm.GaussianHMM(parameters.state_count, "diag" if is_scalar else "full", **options)
        peer.means_ = emission["means"].copy()
        peer.covars_ = (emission["covariances"][:, 0] if is_scalar else emission["covariances"]).copy()
    peer.startprob_, peer.transmat_ = parameters.initial_probs.copy(), parameters.transition_matrix.copy()
    return peer


def prepare_hmmlearn(parameters, y, operation, **options):
    lengths = [len(sequence) for sequence in y] if isinstance(y, list) else None
    y, peer = np.concatenate(y) if lengths else y, build_hmmlearn_model(parameters, **options)

    def run_em():
        initial_model = build_hmmlearn_model(parameters, n_iter=UPDATE_COUNT, tol=-np.inf, **options)
        return initial_model.fit(y, lengths).monitor_.history[0]

    return {
        "em": run_em,
        "score": lambda: peer.score(y, lengths),
        "decode": lambda: peer.decode(y, lengths)[1],
        "smooth": lambda: peer.predict_proba(y, lengths),
    }[operation]


def prepare_hmmlearn_with_fallback(parameters, y, operation):
    """Use hmmlearn's scaling mode, or its slower log mode where scaling underflows or leaves a state empty."""
    calls = [prepare_hmmlearn(parameters, y, operation, implementation=mode) for mode in ("scaling", "log")]

    def run_operation():
        try:
            return calls[0]()
        except ValueError:
            del calls[0]
            return calls[0]()

    return run_operation


def prepare_dynamax(parameters, y, operation):
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax import hidden_markov_model as hmm

    emission, state_count, column_count = parameters.emission, parameters.state_count, parameters.column_count
    batch, inputs = np.array(y if isinstance(y, list) else [y]), None
    values = {"initial_probs": parameters.initial_probs, "transition_matrix": parameters.transition_matrix}
    match parameters.family:
        case "Poisson":
            peer = hmm.PoissonHMM(state_count, column_count)
            values["emission_rates"] = emission["rates"]
        case "Categorical":
            peer = hmm.CategoricalHMM(state_count, 1, emission["probs"].shape[1])
            values["emission_probs"] = emission["probs"][:, None]
        case "Autoregressive":
            peer = hmm.LinearAutoregressiveHMM(state_count, column_count, 1)
            # dynamax would score the first row against a context of zeros, so it starts at the second row.
            batch, inputs = batch[:, 1:], jax.numpy.asarray(batch[:, :-1])
            values["initial_probs"] = parameters.initial_probs @ parameters.transition_matrix
            values["emission_weights"], values["emission_biases"] = emission["coefficients"], emission["offsets"]
            values["emission_covariances"] = emission["covariances"]
        case _:
            peer = hmm.GaussianHMM(state_count, column_count)
            values["emission_means"], values["emission_covariances"] = emission["means"], emission["covariances"]
    initial_params, properties = peer.initialize(**{name: jax.numpy.asarray(value) for name, value in values.items()})
    batch, m_step_state = jax.numpy.asarray(batch), peer.initialize_m_step_state(initial_params, properties)

    def compile_batched(method):
        def apply_to_batch(params, batch, inputs):
            if len(batch) > 1:
                return jax.vmap(partial(method, params))(batch, inputs)
            # A single sequence runs faster without vmap.
            result = method(params, batch[0], None if inputs is None else inputs[0])
            return jax.tree.map(lambda array: array[None], result)

        return jax.jit(apply_to_batch)

    @jax.jit
    def update_params(params, batch, inputs):
        statistics, log_likelihoods = compile_batched(peer.e_step)(params, batch, inputs)
        return peer.m_step(params, properties, statistics, m_step_state)[0], log_likelihoods.sum()

    def run_em():
        params, history = initial_params, []
        for _ in range(UPDATE_COUNT):
            params, log_likelihood = update_params(params, batch, inputs)
            history.append(log_likelihood)
        jax.block_until_ready(params)
        return float(history[0])

    score, decode = compile_batched(peer.marginal_log_prob), compile_batched(peer.most_likely_states)
    smooth = compile_batched(lambda *arguments: peer.smoother(*arguments).smoothed_probs)
    return {
        "em": run_em,
        "score": lambda: float(score(initial_params, batch, inputs).sum()),
        "decode": lambda: np.asarray(decode(initial_params, batch, inputs)).ravel(),
        "smooth": lambda: np.asarray(smooth(initial_params, batch, inputs)).reshape(-1, state_count),
    }[operation]


def prepare_pylibhmm(parameters, y, operation):
    import pylibhmm as hmm

    emission, is_scalar = parameters.emission, parameters.column_count == 1
    sequences = [np.array(rows[:, 0] if is_scalar else rows, float) for rows in (y if isinstance(y, list) else [y])]
    trainer_class, scorer_class, decoder_class = (
        getattr(hmm, name if is_scalar else f"MV{name}")
        for name in ("BaumWelchTrainer", "ForwardBackwardCalculator", "ViterbiCalculator")
    )

    def build_distribution(state):
        if parameters.family == "Poisson":
            return hmm.Poisson(emission["rates"][state, 0])
        if parameters.family == "Categorical":
            distribution = hmm.Discrete(emission["probs"].shape[1])
            for symbol, probability in enumerate(emission["probs"][state]):
                distribution.set_probability(symbol, probability)
            return distribution
        if is_scalar:
            return hmm.Gaussian(emission["means"][state, 0], emission["covariances"][state, 0, 0] ** 0.5)
        distribution = hmm.FullCovGaussian(parameters.column_count)
        distribution.set_parameters(emission["means"][state].copy(), emission["covariances"][state].copy())
        return distribution

    def build_model():
        peer = (hmm.Hmm if is_scalar else hmm.HmmMV)(parameters.state_count)
        peer.set_pi(parameters.initial_probs.copy())
        peer.set_trans(parameters.transition_matrix.copy())
        for state in range(parameters.state_count):
            peer.set_distribution(state, build_distribution(state))
        return peer

    def run_em():
        trainer, history = trainer_class(build_model(), sequences), []
        for _ in range(UPDATE_COUNT):
            trainer.train()
            history.append(trainer.last_log_probability)
        return history[0]

    peer = build_model()
    return {
        "em": run_em,
        "score": lambda: sum(scorer_class(peer, sequence).log_probability for sequence in sequences),
        "decode": lambda: np.concatenate([decoder_class(peer, sequence).decode() for sequence in sequences]),
    }[operation]
