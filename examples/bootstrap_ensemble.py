"""Error bars on scikit-learn's diabetes data, from networks fitted to bootstrap samples."""

import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import autodispatch as ad

MEMBERS = 32
x, y = load_diabetes(return_X_y=True)
x, x_test, y, y_test = train_test_split(x, y, random_state=1)

# The scalers are layers, so the ensemble takes raw features and gives raw progression.
standardise, restore = ad.Scale(1 / x.std(0), -x.mean(0) / x.std(0)), ad.Scale(y.std(), y.mean())
ensemble = ad.Ensemble(
    ad.Chain(standardise, ad.Dense(10, 32, "tanh"), ad.Dense(32, 1), restore, seed=seed)
    for seed in range(MEMBERS)
)
samples = np.random.default_rng(0).integers(len(x), size=(MEMBERS, len(x)))
penalty = ad.Penalty(l2=0.03 * y.var())
ensemble.fit(x[samples], y[samples], per_member=True, batch_size=32, penalty=penalty, seed=0)

# A member's errors on the rows that it never saw show the noise that no model can explain.
unseen = np.array([~np.isin(np.arange(len(x)), sample) for sample in samples])
fitted = np.mean(ensemble(x)[..., 0], axis=0, where=unseen)
predictions = ensemble(x_test)[..., 0]
mean, spread = predictions.mean(0), predictions.std(0)
interval = 1.96 * np.sqrt(spread**2 + np.mean((fitted - y) ** 2))

print("observed  predicted  of the mean  of one patient (95%)")
for row in range(8):
    bars = f"+/- {1.96 * spread[row]:3.0f}      +/- {interval[row]:3.0f}"
    print(f"{y_test[row]:8.0f}  {mean[row]:9.0f}      {bars}")
print(f"R^2 {1 - np.mean((mean - y_test) ** 2) / y_test.var():.2f}")
print(f"coverage {np.mean(abs(mean - y_test) < interval):.2f}")
