"""Poisson, binomial and categorical emissions in the Gibbs sampler."""

import math
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.emissions.categorical import Codes, count_codes, gather_by_code
from latentia.backends.cpu.emissions.poisson import compute_poisson_log_densities, compute_weighted_sums
from latentia.backends.cpu.gibbs.conditionals import (
    COMPLEMENT_POWER,
    POWER,
    RATE,
    SimplexRows,
    draw_dirichlet,
    draw_scalars,
)
from latentia.backends.cpu.gibbs.sweeps import create_sweep_kernel
from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import subroutine
from latentia.jit.linking import link_kernel
from latentia.jit.simd import disable_unrolling

_compute_poisson_log_densities = link_kernel(compute_poisson_log_densities)
_compute_weighted_sums, _draw_scalars = link_kernel(compute_weighted_sums), link_kernel(draw_scalars)
_gather_by_code, _count_codes = link_kernel(gather_by_code), link_kernel(count_codes)


class CountArrays(NamedTuple):
    """Packed counts, and their Poisson rates or binomial probabilities."""

    values: Floats  # (D, size). NaN is missing.
    zeros: Floats  # (size,), in place of the log factorials, on which no draw depends.
    trials: float  # 0 for the Poisson distribution.
    parameters: Floats  # (K × D,)
    groups: Ints  # (K × D,): each entry's row of `terms`, or -1 if it is constant.
    terms: Floats  # (2, groups, 10): the priors, and working memory.
    coefficients: Floats  # (2, K, D): working memory.


class SymbolArrays(NamedTuple):
    """Packed codes of words, and their probabilities. A word is a symbol with its context, which may be empty."""

    codes: Codes  # (size,). The last code is for rows that are not scored.
    rows: SimplexRows  # (K × contexts, symbols)
    table: Floats  # (K, words + 1): working memory.


@subroutine
def _compute_count_densities(arrays: CountArrays, out: Floats) -> None:
    """Both log densities have the form y × slope − offset, which the Poisson kernel evaluates."""
    disable_unrolling()
    offsets, slopes = arrays.coefficients[0], arrays.coefficients[1]
    for k in range(len(offsets)):
        for d in range(offsets.shape[1]):
            x = arrays.parameters[k * offsets.shape[1] + d]
            log_complement = math.log1p(-x) if arrays.trials else 0.0
            offsets[k, d] = -arrays.trials * log_complement if arrays.trials else x
            slopes[k, d] = math.log(x) - log_complement
    _compute_poisson_log_densities(arrays.values, arrays.zeros, offsets, slopes, out)


@subroutine
def _draw_count_parameters(arrays: CountArrays, weights: Floats, rng: np.random.Generator) -> None:
    disable_unrolling()
    terms, column_count = arrays.terms[1], len(arrays.values)
    for group in range(len(terms)):
        for j in range(terms.shape[1]):
            terms[group, j] = arrays.terms[0, group, j]
    sums = arrays.coefficients
    _compute_weighted_sums(arrays.values, weights, sums)
    for index, group in enumerate(arrays.groups):
        row_count, total = (
            sums[0, index // column_count, index % column_count],
            sums[1, index // column_count, index % column_count],
        )
        if group >= 0:
            terms[group, POWER] += total
            terms[group, COMPLEMENT_POWER] += arrays.trials * row_count - total if arrays.trials else 0.0
            terms[group, RATE] += 0.0 if arrays.trials else row_count
    _draw_scalars(terms, arrays.groups, arrays.parameters, rng)


@subroutine
def _compute_symbol_densities(arrays: SymbolArrays, out: Floats) -> None:
    disable_unrolling()
    probs, table = arrays.rows.probs, arrays.table
    context_count, symbol_count = len(probs) // len(table), probs.shape[1]
    for row in range(len(probs)):
        table[row // context_count, table.shape[1] - 1] = 0
        for j in range(symbol_count):
            table[row // context_count, row % context_count * symbol_count + j] = math.log(probs[row, j])
    _gather_by_code(arrays.table, arrays.codes, out)


@subroutine
def _draw_symbol_probabilities(arrays: SymbolArrays, weights: Floats, rng: np.random.Generator) -> None:
    disable_unrolling()
    counts = arrays.table
    for k in range(len(counts)):
        for code in range(counts.shape[1]):
            counts[k, code] = 0
    _count_codes(weights, arrays.codes, counts)
    row_count, symbol_count = arrays.rows.probs.shape
    context_count = row_count // len(counts)
    for row in range(row_count):
        draw_dirichlet(arrays.rows, row, counts[row // context_count][row % context_count * symbol_count :], rng)


run_count_sweeps = create_sweep_kernel(_compute_count_densities, _draw_count_parameters)
run_symbol_sweeps = create_sweep_kernel(_compute_symbol_densities, _draw_symbol_probabilities)
