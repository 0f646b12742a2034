"""Find the GC-rich segments of a simulated genome, with the uncertainty of each boundary."""

import matplotlib.pyplot as plt
import numpy as np

import latentia as lt

true_emission = lt.Categorical([[0.29, 0.21, 0.21, 0.29], [0.2, 0.3, 0.3, 0.2]], symbols="ACGT")
sample = lt.HMM(2, true_emission, [[0.9998, 0.0002], [0.0004, 0.9996]], "stationary").sample(30_000, seed=4)
genome = "".join(sample.observations[:, 0])
genome = genome[:12_000] + "N" * 300 + genome[12_300:]  # A segment of unknown bases.

# The starting values distinguish the states, so each name stays with its state.
initial_emission = lt.Categorical([[0.3, 0.2, 0.2, 0.3], [0.2, 0.3, 0.3, 0.2]], symbols="ACGT", missing="N")
model = lt.fit(
    lt.HMM(["AT-rich", "GC-rich"], initial_emission, [[0.99, 0.01], [0.01, 0.99]], "stationary"), genome
).model

decoded = model.decode(genome)
print(decoded.segments())
print(f"{np.mean(decoded.states == sample.states):.1%} of the bases are decoded correctly.")

# Posterior paths give an interval for any function of the state sequence.
paths = model.sample_states(genome, n=100, seed=1)
low, high = np.quantile(paths.sum(axis=1), [0.05, 0.95])
print(f"{low:,.0f} to {high:,.0f} bases are GC-rich (90% interval), and the true count is {sample.states.sum():,}.")

figure, (top, middle, bottom) = plt.subplots(
    3, figsize=(10, 6), height_ratios=[6, 4, 1], sharex=True, layout="constrained"
)
lt.plot(model.smooth(genome), ax=top)
top.label_outer()
for ax, rows, label in ((middle, paths, "posterior paths"), (bottom, sample.states[None], "true states")):
    ax.imshow(rows[:, ::10], extent=(0, len(genome), 0, 1), aspect="auto", cmap="Greys", vmin=0, vmax=1.5)
    ax.set(ylabel=label, yticks=[])
bottom.set_xlabel("base (dark is GC-rich)")
figure.savefig("dna_segments.png")
