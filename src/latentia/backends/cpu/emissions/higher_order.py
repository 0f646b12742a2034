"""Simulation of symbols that depend on the symbols before them."""

from latentia.core.arrays import Bools, Floats, Ints
from latentia.jit.decorators import kernel


@kernel(refcount=False)
def sample_symbols(
    cumulative_probs: Floats, states: Ints, contexts: Ints, start_mask: Bools, uniforms: Floats, out: Ints
) -> None:
    """Sample symbol codes row by row.

    Parameters
    ----------
    cumulative_probs : ndarray of shape (K, contexts, symbols)
        Distribution functions. A context is a number whose digits are the earlier codes, oldest first.
    states, contexts, start_mask, uniforms : ndarray of shape (rows,)
        Each row's state, its context if `start_mask` selects it, and a uniform variate.
    out : ndarray of shape (rows,)
        Receives the codes.
    """
    _, context_count, symbol_count = cumulative_probs.shape
    context = 0
    for t in range(len(out)):
        context, code = contexts[t] if start_mask[t] else context, 0
        threshold = uniforms[t] * cumulative_probs[states[t], context, symbol_count - 1]
        while code < symbol_count - 1 and cumulative_probs[states[t], context, code] <= threshold:
            code += 1
        out[t], context = code, (context * symbol_count + code) % context_count
