"""`latentia demo`: twelve autoregressive states on the Lorenz attractor."""

import sys
from pathlib import Path

import numpy as np

import latentia as lt
from latentia.core.arrays import Floats
from latentia.core.atomic_write import replace_atomically
from latentia.reporting.plots.phase_portraits import create_state_portraits


def _simulate_lorenz(row_count: int, interval: float = 0.15, substeps: int = 10) -> Floats:
    """Integrate the Lorenz system (σ 10, ρ 28, β 8/3) by fourth-order Runge-Kutta, with a row every `interval`."""

    def compute_derivative(x: float, y: float, z: float) -> tuple[float, float, float]:
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    h, (x, y, z), path = interval / substeps, (11.58, 13.548, 28.677), []
    for _ in range(row_count):
        path.append((x, y, z))
        for _ in range(substeps):
            k1 = compute_derivative(x, y, z)
            k2 = compute_derivative(x + h / 2 * k1[0], y + h / 2 * k1[1], z + h / 2 * k1[2])
            k3 = compute_derivative(x + h / 2 * k2[0], y + h / 2 * k2[1], z + h / 2 * k2[2])
            k4 = compute_derivative(x + h * k3[0], y + h * k3[1], z + h * k3[2])
            x, y, z = (value + h / 6 * (k1[i] + 2 * k2[i] + 2 * k3[i] + k4[i]) for i, value in enumerate((x, y, z)))
    return np.array(path)


def run_demo(output_directory: Path) -> None:
    """Simulate the Lorenz system, fit and decode it, and save the model and a phase portrait.

    Parameters
    ----------
    output_directory : Path
        Directory for the two files. It is created if necessary.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    print("Fitting 12 autoregressive states to 20,000 points of the Lorenz system.", file=sys.stderr)
    data = dict(zip("xyz", _simulate_lorenz(20_000).T, strict=True))
    fit = lt.fit(lt.HMM(12, lt.Autoregressive(order=1, prior=lt.InverseWishart(alpha=4, beta=0.1))), data, starts=16)
    fit.model.save(output_directory / "lorenz.json")
    figure = create_state_portraits(
        fit.model.decode(data), ["x", "z"], "The Lorenz attractor, divided into nearly linear regions"
    )
    with replace_atomically(output_directory / "lorenz.png") as path:
        figure.savefig(path, dpi=120)
    print(f"Log-likelihood {fit.log_likelihood / fit.n_scored:.3f} nats per row.")
    print(f"Wrote {output_directory / 'lorenz.png'} and {output_directory / 'lorenz.json'}.")
