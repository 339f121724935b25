"""From the start of a process to the first gradient of `replay`, and the first update of `sac`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from race import show

REPLAY = "from jobs import JOBS; from runners import {0}; {0}.gradient(JOBS['replay']).run()"
SAC = (
    "from functions import FUNCTION_JOBS, sac; sac.{0}(*FUNCTION_JOBS['sac'].sizes, spread=1)[0]()"
)
#: Each with the share of JAX's time that it may take, with its kernels cached and with none.
PROGRAMS = {"replay": (REPLAY, 1, 3), "sac": (SAC, 0.5, 2)}


def seconds_to_exit(program, home):
    """The process leaves at once when it has its answer, so that shutting down is not counted."""
    command = [sys.executable, "-c", program + "; import os; os._exit(0)"]
    environment = {**os.environ, "AUTODISPATCH_HOME": home}
    start = time.perf_counter()
    subprocess.run(command, cwd=Path(__file__).parent, env=environment, check=True)
    return time.perf_counter() - start


def measure(n_rounds=3):
    for name, (program, most_cached, most_cold) in PROGRAMS.items():
        rounds, programs = [], [program.format(each) for each in ("ours", "ours", "with_jax")]
        for _ in range(n_rounds):
            with tempfile.TemporaryDirectory() as home:
                rounds.append([seconds_to_exit(each, home) for each in programs])
        cold, cached, jax = map(min, zip(*rounds, strict=True))
        yield f"{name}, in JAX: {show(jax)}"
        yield f"  kernels cached: {show(cached)}, {cached / jax:.2f} of it (at most {most_cached})"
        yield f"  none cached: {show(cold)}, {cold / jax:.2f} of it (at most {most_cold})"
