"""A histogram treats readings as unordered symbols. A Gaussian uses their distances, so it needs less data."""

import matplotlib.pyplot as plt
import numpy as np

import latentia as lt

true_model = lt.HMM(
    2, lt.Gaussian(means=[70, 150], covariances=[14**2, 22**2]), [[0.95, 0.05], [0.1, 0.9]], "stationary"
)
readings = true_model.sample(15_000, seed=1).observations.round().clip(0, 255)  # Quantized to 8 bits.
training, held_out = readings[:10_000], readings[10_000:]

# Without a prior, a histogram gives probability zero to every value that is absent from the training data.
histogram = lt.Categorical(symbols=range(256), prior=lt.Dirichlet(1.1))
models = {"Histogram": lt.HMM(2, histogram), "Gaussian": lt.HMM(2, lt.Gaussian())}


def compute_log_loss(model):
    """Return the mean negative log of each held-out reading's one-step-ahead probability, in nats."""
    prediction = model.predictive(held_out)
    return -np.log(prediction.cdf(held_out + 0.5) - prediction.cdf(held_out - 0.5)).mean()


sizes, values = [200, 600, 2000, 10_000], np.arange(256)
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for name, model in models.items():
    fitted = {size: lt.fit(model, training[:size], starts=3).model for size in sizes}
    losses = [compute_log_loss(fitted_model) for fitted_model in fitted.values()]
    print(f"{name:9}", *(f"{size} rows: {nats:.3f}  " for size, nats in zip(sizes, losses, strict=True)))
    right.semilogx(sizes, losses, "o-", label=name)

    # At a long horizon, the forecast converges to the stationary distribution of a reading.
    forecast = fitted[600].forecast(training[:600], steps=100)
    left.plot(values[1:], np.diff([forecast.cdf(value + 0.5)[-1, 0] for value in values]), label=name)

right.axhline(compute_log_loss(true_model), color="gray", linestyle=":", label="The true model")
left.set(xlabel="reading", ylabel="probability", title="Fitted to 600 rows")
right.set(xlabel="training rows", ylabel="nats per row", title="Loss on held-out rows")
right.legend()
figure.savefig("gaussian_versus_histogram.png")
