"""A deep ensemble (Lakshminarayanan and others, 2017): each member gives a mean and a variance."""

import numpy as np

import autodispatch as ad

rng = np.random.default_rng(0)


def true_noise(x):
    return 0.05 + 0.15 * (1 + np.tanh(x))


def measure(n_rows):
    x = rng.uniform(-3, 3, (n_rows, 1))
    return x, np.sin(2 * x) + true_noise(x) * rng.normal(size=x.shape)


def moments(output):
    return output[..., 0], ad.softplus(output[..., 1]) + 1e-6


def negative_log_likelihood(output, target):
    mean, variance = moments(output)
    return 0.5 * (np.log(2 * np.pi * variance) + (target[0] - mean) ** 2 / variance)


ensemble = ad.Ensemble(ad.mlp([1, 32, 32, 2], "tanh", seed=seed) for seed in range(5))
history = ensemble.fit(
    *measure(1000),
    loss=negative_log_likelihood,
    optimizer=ad.Adam(3e-3),
    epochs=1000,
    batch_size=50,
    validation=measure(300),
    patience=20,
    seed=0,
)
print("each member stopped after", *np.isfinite(history.loss).sum(axis=1), "of 1000 epochs")


def predict(x):
    """The mean, the noise that the members see, and their doubt, which more data would remove."""
    means, variances = moments(ensemble(x))
    return means.mean(axis=0), np.sqrt(variances.mean(axis=0)), means.std(axis=0)


print("    x   mean  noise  (true)  doubt")
grid = np.array([-2.5, -1, 0, 1, 2.5, 6])  # The last is outside the data.
for x, mean, noise, doubt in zip(grid, *predict(grid[:, None]), strict=True):
    print(f"{x:5.1f}  {mean:5.2f}  {noise:5.2f}  ({true_noise(x):4.2f})  {doubt:5.2f}")

x, y = measure(5000)
mean, noise, doubt = predict(x)
print(f"coverage {np.mean(abs(y[:, 0] - mean) < 1.96 * np.hypot(noise, doubt)):.3f}")
print(f"error in the noise {np.mean(abs(noise / true_noise(x[:, 0]) - 1)):.3f}")
