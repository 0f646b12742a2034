"""Smith's doubling iteration for the discrete Lyapunov equation, on matrices too small for BLAS to repay a call."""

from latentia.core.arrays import Floats
from latentia.jit.decorators import kernel, subroutine
from latentia.jit.row_vectors import get_entry, set_entry

_NEGLIGIBLE_POWER = 1e-100  # Each iteration squares the entries, so their units hardly affect when they reach this.


@kernel(refcount=False, nogil=False)
def run_doubling(work: Floats, max_iterations: int) -> bool:
    """Sum the series P = Q + F Q Fᵀ + F² Q F²ᵀ + …, doubling the number of terms in each iteration.

    Parameters
    ----------
    work : ndarray of shape (4, n, n)
        Q, which becomes P; F; and scratch.
    max_iterations : int

    Returns
    -------
    bool
        Whether the powers of F vanished, which proves it stable.
    """
    n = work.shape[1]
    solution, power, product, term = n * 0, n * 0 + 1, n * 0 + 2, n * 0 + 3
    for _ in range(max_iterations):
        _multiply_transposed(work, product, power, solution, n)
        _multiply_transposed(work, term, product, power, n)
        is_negligible = True
        for i in range(n):
            for j in range(n):
                change = (get_entry((work, term, i, j)) + get_entry((work, term, j, i))) / 2
                set_entry((work, solution, i, j), get_entry((work, solution, i, j)) + change)
                set_entry((work, product, j, i), get_entry((work, power, i, j)))
                is_negligible &= abs(get_entry((work, power, i, j))) < _NEGLIGIBLE_POWER
        if is_negligible:
            return True
        _multiply_transposed(work, term, power, product, n)
        power, term = term, power
    return False


@subroutine
def _multiply_transposed(work: Floats, target: int, left: int, right: int, n: int) -> None:
    """Compute `work[target] = work[left] @ work[right].T`."""
    for i in range(n):
        for j in range(n):
            total = 0.0
            for k in range(n):
                total += get_entry((work, left, i, k)) * get_entry((work, right, j, k))
            set_entry((work, target, i, j), total)
