"""Odd shapes against the fastest peer and the FMA peak: `python benchmarks/sweep.py [N [SEED]]`.

`make sweep-avx2` holds us, NumPy and PyTorch to AVX2. ONNX Runtime and JAX's products cannot be.
"""

import sys

import numpy as np
from compare import compare
from jobs import Job
from peak import peak_loop
from race import show

from autodispatch._routes.machine import usable_cores

SECONDS_PER_SHAPE = 0.5


def draw(rng, index):
    """Every fourth is a batched gradient with no width under 32, where the peak is in reach."""
    batched = index % 4 == 3

    def log_uniform(low, high, size=None):
        return np.exp(rng.uniform(np.log(low), np.log(high + 1), size)).astype(int).tolist()

    return Job(
        "gradient" if index % 2 else "forward",
        tuple(log_uniform(32 if batched else 3, 300, rng.integers(3, 6))),
        "relu" if batched else str(rng.choice(["relu", "tanh"])),
        log_uniform(500 if batched else 1, 10_000),
        dtype=str(rng.choice(["float32", "float64"])),
    )


def sweep(n_shapes=100, seed=0):
    rng, ratios, shares = np.random.default_rng(seed), [], []
    for index in range(n_shapes):
        job = draw(rng, index)
        loop, loop_flops = peak_loop(job.dtype)
        result = compare(job, SECONDS_PER_SHAPE, {"peak": loop})
        seconds, cores = (
            result.seconds["autodispatch"],
            1 if result.route == "numba" else usable_cores(),
        )
        share = job.flops / seconds / (cores * loop_flops / result.seconds["peak"])
        ratios.append(result.ratio)
        shares += [share] * (index % 4 == 3)
        shape = f"{'-'.join(map(str, job.widths))}:{job.activation}"
        print(
            f"{job.kind:<9}{shape:<26}{job.dtype}{job.rows:>6} rows {result.route:<14}"
            f"{show(seconds):>9}{share:>5.0%} of peak {result.ratio:>6.2f}x {result.peer}",
            flush=True,
        )
    print(f"against the fastest peer: median {np.median(ratios):.2f}x, worst {min(ratios):.2f}x")
    print(f"batched gradients: median {np.median(shares):.0%} of peak, worst {min(shares):.0%}")


if __name__ == "__main__":
    sweep(*map(int, sys.argv[1:]))
