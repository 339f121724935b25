"""Times several ways to do one job, in turns, so that a drifting machine treats them alike."""

import os
import time
from pathlib import Path

import numpy as np

TURN_SECONDS = 0.02
PAUSE_SECONDS, MOST_PAUSES = 0.01, 50


def wait_until_idle():
    """Let the last runner's threads stop spinning, which takes OpenBLAS's over 0.1 s."""
    for _ in range(MOST_PAUSES):
        used = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - used < PAUSE_SECONDS / 10:
            return


def seconds_per_call(run, n_calls):
    start = time.perf_counter()
    for _ in range(n_calls):
        run()
    return (time.perf_counter() - start) / n_calls


def race(runs, seconds=3.0):
    """The best turn of each, in seconds per call. Compiling happens before the first turn."""
    n_calls = {}
    for name, run in runs.items():
        seconds_per_call(run, 2)
        n_calls[name] = max(1, int(TURN_SECONDS / min(seconds_per_call(run, 1) for _ in range(2))))
    turns, deadline = [], time.perf_counter() + seconds
    while len(turns) < 3 or time.perf_counter() < deadline:
        turns.append([])
        for name, run in runs.items():
            wait_until_idle()
            run()
            turns[-1].append(seconds_per_call(run, n_calls[name]))
    return dict(zip(runs, np.min(turns, axis=0), strict=True))


def paired_ratio(run, baseline, n_pairs=300):
    """The median of run / baseline over millisecond turns, for two calls that differ little."""
    seconds_per_call(run, 3), seconds_per_call(baseline, 3)
    n_calls = max(1, int(1e-3 / seconds_per_call(baseline, 3)))
    pairs = [[seconds_per_call(f, n_calls) for f in (run, baseline)] for _ in range(n_pairs)]
    return np.median(np.divide(*np.transpose(pairs)))


def stolen_seconds():
    """Per core, how long a hypervisor has kept this machine waiting. 0 where that is not known."""
    try:
        ticks = Path("/proc/stat").read_text().split()[8]
    except OSError:
        return 0.0
    return int(ticks) / os.sysconf("SC_CLK_TCK") / os.cpu_count()


def show(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"
