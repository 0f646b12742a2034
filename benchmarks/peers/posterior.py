"""NumPyro's NUTS on a Gaussian HMM with two states, whose path is integrated out by the forward algorithm."""

import time

import numpy as np

MEAN_SD, VARIANCE_SHAPE, VARIANCE_SCALE = 10.0, 2.0, 2.0


def run_numpyro(y, warmup, draw_count):
    """Return the draws of one chain, with shape (draws, 6), and the CPU seconds that they took without the warmup.

    The columns are the means, the variances and the self-transition probabilities. The chain starts near the mode.
    """
    import jax
    import numpyro
    from jax import numpy as jnp
    from numpyro import distributions, infer

    numpyro.enable_x64()

    def compute_log_likelihood(log_densities, matrix):
        shifts = jax.lax.stop_gradient(log_densities.max(axis=1))
        densities = jnp.exp(log_densities - shifts[:, None])

        def advance_filter(probs, row):
            weights = (probs[:, None] * matrix).sum(axis=0) * row
            return weights / weights.sum(), weights.sum()

        # This scan is faster than multiplying the rows' matrices pairwise.
        return shifts.sum() + jnp.log(jax.lax.scan(advance_filter, densities[0] / 2, densities[1:])[1]).sum()

    def define_model():
        means = numpyro.sample("means", distributions.Normal(0, MEAN_SD).expand([2]))
        variances = numpyro.sample("variances", distributions.InverseGamma(VARIANCE_SHAPE, VARIANCE_SCALE).expand([2]))
        matrix = numpyro.sample("matrix", distributions.Dirichlet(jnp.ones((2, 2))))
        log_densities = distributions.Normal(means, jnp.sqrt(variances)).log_prob(y)
        numpyro.factor("likelihood", compute_log_likelihood(log_densities, matrix))

    start = {"means": jnp.array([0.0, 3]), "variances": jnp.ones(2), "matrix": 0.1 + 0.8 * jnp.eye(2)}
    info = infer.util.initialize_model(jax.random.key(0), define_model, init_strategy=infer.init_to_value(values=start))
    initialize, advance = infer.hmc.hmc(info.potential_fn, algo="NUTS")
    state, advance = initialize(info.param_info, warmup, rng_key=jax.random.key(1)), jax.jit(advance)
    for _ in range(warmup):
        state = advance(state)
    jax.block_until_ready(state)
    positions, start_time = [], time.process_time()
    for _ in range(draw_count):
        positions.append((state := advance(state)).z)
    jax.block_until_ready(state)
    seconds = time.process_time() - start_time
    draws = jax.vmap(info.postprocess_fn)(jax.tree.map(lambda *values: np.stack(values), *positions))
    return np.hstack([draws["means"], draws["variances"], draws["matrix"].diagonal(axis1=1, axis2=2)]), seconds
