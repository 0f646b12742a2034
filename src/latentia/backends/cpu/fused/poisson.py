"""Poisson emissions in the compiled EM loop and in the kernel for short sequences."""

import math
from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.emissions import poisson
from latentia.backends.cpu.fused.em import create_em_kernel
from latentia.backends.cpu.fused.sequence import create_sequence_kernel, pack_rows
from latentia.backends.cpu.fused.simplex import has_growing_entry
from latentia.backends.cpu.simplex import exponentiate_step
from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import kernel, subroutine
from latentia.jit.linking import link_kernel
from latentia.jit.simd import disable_unrolling

_add_log_factorials = link_kernel(poisson.add_log_factorials)
_compute_poisson_log_densities = link_kernel(poisson.compute_poisson_log_densities)
_compute_weighted_sums = link_kernel(poisson.compute_weighted_sums)
_estimate_rates = link_kernel(poisson.estimate_rates)


class PoissonIterates(NamedTuple):
    """Packed counts, and several values of the rates with their statistics."""

    values: Floats  # (D, size)
    log_factorials: Floats  # (size,)
    rates: Floats  # (iterates, K, D)
    sums: Floats  # (iterates, 2, K, D)
    log_rates: Floats  # (K, D): working memory.
    fixed_mask: Bools  # (K, D), including the rates that are zero.
    max_rate: float  # Larger rates need another formula for the density, and are declined.


@subroutine
def _compute_log_densities(iterates: PoissonIterates, iterate: int, out: Floats) -> float:
    disable_unrolling()
    rates, log_prior = iterates.rates[iterate], 0.0
    for k in range(len(rates)):
        for d in range(rates.shape[1]):
            iterates.log_rates[k, d] = math.log(rates[k, d])
            if rates[k, d] > iterates.max_rate:
                log_prior = np.nan
    _compute_poisson_log_densities(iterates.values, iterates.log_factorials, rates, iterates.log_rates, out)
    return log_prior


@subroutine
def _compute_statistics(iterates: PoissonIterates, iterate: int, weights: Floats) -> None:
    _compute_weighted_sums(iterates.values, weights, iterates.sums[iterate])


@subroutine
def _update_parameters(iterates: PoissonIterates, source: int, target: int) -> bool:
    _estimate_rates(iterates.sums[source], iterates.fixed_mask, iterates.rates[source], iterates.rates[target])
    return True


@subroutine
def _store_coordinates(iterates: PoissonIterates, base: int, iterate: int, out: Floats) -> int:
    disable_unrolling()
    state_count, column_count = iterates.fixed_mask.shape
    for k in range(state_count):
        for d in range(column_count):
            ratio = 1.0 if iterates.fixed_mask[k, d] else iterates.rates[iterate, k, d] / iterates.rates[base, k, d]
            out[k * column_count + d] = math.log(ratio)
    return state_count * column_count


@subroutine
def _apply_coordinates(iterates: PoissonIterates, base: int, vector: Floats, target: int) -> bool:
    disable_unrolling()
    state_count, column_count = iterates.fixed_mask.shape
    for k in range(state_count):
        for d in range(column_count):
            iterates.rates[target, k, d] = iterates.rates[base, k, d] * exponentiate_step(vector[k * column_count + d])
    return True


@subroutine
def _is_regular_update(iterates: PoissonIterates, source: int, target: int) -> bool:
    return not has_growing_entry(iterates.rates, source, target)


@kernel
def _score_rows(arrays: tuple[Floats, Floats], values: Floats, lane_count: int, _: Bools, out: Floats) -> bool:
    """Compute the log densities from the rates and their logarithms."""
    y, log_factorials = np.empty((values.shape[1], out.shape[1])), np.zeros(out.shape[1])
    pack_rows(values, 0, len(values), lane_count, y)
    if not _add_log_factorials(y, log_factorials):
        return False
    _compute_poisson_log_densities(y, log_factorials, arrays[0], arrays[1], out)
    return True


run_poisson_em = create_em_kernel(
    _compute_log_densities,
    _compute_statistics,
    _update_parameters,
    _store_coordinates,
    _apply_coordinates,
    _is_regular_update,
)
run_poisson_sequence = create_sequence_kernel(_score_rows)
