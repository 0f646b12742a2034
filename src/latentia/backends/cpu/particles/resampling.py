"""The four resampling schemes. In each, a particle's expected number of offspring is proportional to its weight."""

import math

from latentia.core.arrays import Floats, Ints
from latentia.jit.decorators import kernel

SCHEMES = ("systematic", "stratified", "residual", "multinomial")
SYSTEMATIC, STRATIFIED, RESIDUAL = range(3)


@kernel
def resample(scheme: int, weights: Floats, total: float, uniforms: Floats, ancestors: Ints) -> None:
    """Choose n ancestor indices, in ascending order.

    Each particle writes its index where its offspring begin, and the next particle overwrites it if there are none,
    so the systematic and stratified schemes need no branch. The last particle of positive weight takes the remainder.

    Parameters
    ----------
    scheme : int
        Index in `SCHEMES`.
    weights : ndarray
    total : float
        Sum of the weights.
    uniforms : ndarray of shape (n + 1,)
        Overwritten. The systematic scheme reads only the first.
    ancestors : ndarray of shape (n + 1,)
        Receives the indices in its first n entries.
    """
    n, last = len(ancestors) - 1, len(weights) - 1
    while weights[last] == 0:
        last -= 1
    for k in range(n + 1):
        ancestors[k] = 0
    scale, cumulative = n / total, 0.0
    if scheme == SYSTEMATIC:
        shift = uniforms[0]
        for i in range(last):
            cumulative += weights[i]
            ancestors[min(max(math.ceil(cumulative * scale - shift), 0), n)] = i + 1
    elif scheme == STRATIFIED:
        for i in range(last):
            cumulative += weights[i]
            k = min(int(cumulative * scale), n - 1)
            ancestors[k + (uniforms[k] < cumulative * scale - k)] = i + 1
    else:
        deterministic_scale = scale if scheme == RESIDUAL else 0.0
        random_count = n
        for i in range(last + 1):
            random_count -= int(weights[i] * deterministic_scale)
        spacing = 0.0  # Sums of exponentials, scaled, are sorted uniforms.
        for k in range(random_count + 1):
            spacing -= math.log(1 - uniforms[k])
            uniforms[k] = spacing
        deterministic_count, drawn_count = 0, 0
        for i in range(last):
            deterministic_count += int(weights[i] * deterministic_scale)
            cumulative += weights[i] * scale - int(weights[i] * deterministic_scale)
            while drawn_count < random_count and uniforms[drawn_count] * random_count < cumulative * spacing:
                drawn_count += 1
            ancestors[deterministic_count + drawn_count] = i + 1
    parent = 0
    for k in range(n):
        parent = max(parent, ancestors[k])
        ancestors[k] = parent
