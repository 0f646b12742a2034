"""Categorical emissions in the compiled EM loop and in the kernel for short sequences."""

from typing import NamedTuple

import numpy as np

from latentia.backends.cpu.emissions import categorical
from latentia.backends.cpu.emissions.categorical import Codes
from latentia.backends.cpu.fused.em import create_em_kernel
from latentia.backends.cpu.fused.sequence import create_sequence_kernel, pack_rows
from latentia.backends.cpu.fused.simplex import (
    SimplexIterates,
    apply_simplex_coordinates,
    has_growing_entry,
    store_log_probs,
    store_simplex_coordinates,
    update_simplex,
)
from latentia.core.arrays import Bools, Floats
from latentia.jit.decorators import kernel, subroutine
from latentia.jit.linking import link_kernel

_encode_symbols, _gather_by_code = link_kernel(categorical.encode_symbols), link_kernel(categorical.gather_by_code)
_count_codes = link_kernel(categorical.count_codes)
_count_codes_by_comparison = link_kernel(categorical.count_codes_by_comparison)


class CategoricalIterates(NamedTuple):
    """Packed symbol codes, and several values of the probabilities with their counts."""

    codes: Codes  # (size,). The last code is for missing rows.
    float_codes: Floats  # The same as floats to count them by comparison, or else empty.
    simplex: SimplexIterates
    log_probs: Floats  # (K, symbols + 1): working memory, whose last column is zero.


@subroutine
def _compute_log_densities(iterates: CategoricalIterates, iterate: int, out: Floats) -> float:
    log_prior = store_log_probs(iterates.simplex, iterate, iterates.log_probs)
    _gather_by_code(iterates.log_probs, iterates.codes, out)
    return log_prior


@subroutine
def _compute_statistics(iterates: CategoricalIterates, iterate: int, weights: Floats) -> None:
    counts = iterates.simplex.counts[iterate]
    for k in range(len(counts)):
        for code in range(counts.shape[1]):
            counts[k, code] = 0
    if len(iterates.float_codes):
        _count_codes_by_comparison(weights, iterates.float_codes, counts)
    else:
        _count_codes(weights, iterates.codes, counts)


@subroutine
def _update_parameters(iterates: CategoricalIterates, source: int, target: int) -> bool:
    update_simplex(iterates.simplex, source, target)
    return True


@subroutine
def _store_coordinates(iterates: CategoricalIterates, base: int, iterate: int, out: Floats) -> int:
    return store_simplex_coordinates(iterates.simplex, base, iterate, out)


@subroutine
def _apply_coordinates(iterates: CategoricalIterates, base: int, vector: Floats, target: int) -> bool:
    apply_simplex_coordinates(iterates.simplex, base, vector, target)
    return True


@subroutine
def _is_regular_update(iterates: CategoricalIterates, source: int, target: int) -> bool:
    return not has_growing_entry(iterates.simplex.probs, source, target)


@kernel
def _score_rows(arrays: tuple[Floats, Floats, Codes], values: Floats, lane_count: int, _: Bools, out: Floats) -> bool:
    """Compute the log densities from their table by code, and from the keys and codes of `encode_symbols`."""
    table, keys, key_codes = arrays
    y, codes = np.empty((1, out.shape[1])), np.empty(out.shape[1], np.int32)
    pack_rows(values, 0, len(values), lane_count, y)
    _encode_symbols(y[0], keys, key_codes, table.shape[1] - 1, codes)
    for code in codes:
        if code < 0:
            return False
    _gather_by_code(table, codes, out)
    return True


run_categorical_em = create_em_kernel(
    _compute_log_densities,
    _compute_statistics,
    _update_parameters,
    _store_coordinates,
    _apply_coordinates,
    _is_regular_update,
)
run_categorical_sequence = create_sequence_kernel(_score_rows)
