"""From the start of a process to the first gradient of the replay job."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from race import show

PROGRAM = "from jobs import JOBS; from runners import {0}; {0}.gradient(JOBS['replay']).run()"


def seconds_to_exit(runner, home):
    """The process leaves at once when it has its answer, so that shutting down is not counted."""
    command = [sys.executable, "-c", PROGRAM.format(runner) + "; import os; os._exit(0)"]
    environment = {**os.environ, "AUTODISPATCH_HOME": home}
    start = time.perf_counter()
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
    return time.perf_counter() - start


def measure(n_rounds=3):
    rounds = []
    for _ in range(n_rounds):
        with tempfile.TemporaryDirectory() as home:
            rounds.append([seconds_to_exit(each, home) for each in ("ours", "ours", "with_jax")])
    cold, cached, jax = map(min, zip(*rounds, strict=True))
    yield f"kernels cached: {show(cached)}, {cached / jax:.2f} of JAX's {show(jax)} (at most 1)"
    yield f"none cached: {show(cold)}, {cold / jax:.2f} of JAX's (at most 3)"
