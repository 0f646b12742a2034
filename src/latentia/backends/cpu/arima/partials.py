"""The Durbin-Levinson map between autoregressive coefficients and partial autocorrelations."""

from latentia.core.arrays import Floats
from latentia.jit.decorators import inline, kernel


@inline
def raise_order(values: Floats, order: int) -> None:
    """Apply one Durbin-Levinson step in place.

    Parameters
    ----------
    values : ndarray
        `order` coefficients and then the next partial autocorrelation. They become ``order + 1`` coefficients.
    order : int
        Current order.
    """
    partial = values[order]
    for i in range((order + 1) // 2):
        first, second = values[i], values[order - 1 - i]
        values[i], values[order - 1 - i] = first - partial * second, second - partial * first


@kernel(refcount=False)
def convert_to_coefficients(values: Floats) -> None:
    """Replace partial autocorrelations by the coefficients of their autoregression.

    Parameters
    ----------
    values : ndarray of shape (order,)
        Modified in place.
    """
    for order in range(len(values)):
        raise_order(values, order)


@kernel(refcount=False)
def convert_to_partials(values: Floats, limit: float) -> bool:
    """Replace autoregressive coefficients by their partial autocorrelations.

    Parameters
    ----------
    values : ndarray of shape (order,)
        Modified in place.
    limit : float
        Magnitude below 1 to which each partial autocorrelation is clipped.

    Returns
    -------
    bool
        Whether none was clipped, which implies a stationary autoregression.
    """
    is_stationary = True
    for order in range(len(values) - 1, -1, -1):
        if not abs(values[order]) <= limit:
            values[order], is_stationary = limit if values[order] > 0 else -limit, False
        partial = values[order]
        scale = 1 / ((1 - partial) * (1 + partial))
        for i in range((order + 1) // 2):
            first, second = values[i], values[order - 1 - i]
            values[i], values[order - 1 - i] = (first + partial * second) * scale, (second + partial * first) * scale
    return is_stationary
