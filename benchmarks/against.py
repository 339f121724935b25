"""Race this tree against an earlier commit: `python benchmarks/against.py COMMIT [JOB ...]`.

Each version runs in a process of its own, and the two take turns.
"""

import multiprocessing
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from jobs import JOBS, ODD_JOBS
from race import TURN_SECONDS, seconds_per_call, show, wait_until_idle

ROOT = Path(__file__).parent.parent
CHAIN_JOBS = {**JOBS, **ODD_JOBS}
N_TURNS = 30


def serve(source, connection):
    """Take a turn of each job that is named, and answer with its seconds per call."""
    sys.path.insert(0, source)
    from runners import ours

    prepared = {}
    while name := connection.recv():
        if name not in prepared:
            run = getattr(ours, CHAIN_JOBS[name].kind)(CHAIN_JOBS[name]).run
            seconds_per_call(run, 3)
            prepared[name] = run, max(1, int(TURN_SECONDS / seconds_per_call(run, 3)))
        run, n_calls = prepared[name]
        run()
        seconds = seconds_per_call(run, n_calls)
        wait_until_idle()
        connection.send(seconds)


def take_turn(connection, name):
    connection.send(name)
    return connection.recv()


def main(commit, *names):
    spawn, connections = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-xC", earlier], input=archive, check=True)
        for tree in (ROOT, earlier):
            near, far = spawn.Pipe()
            spawn.Process(target=serve, args=(f"{tree}/src", far), daemon=True).start()
            connections.append(near)
        for name in names or CHAIN_JOBS:
            turns = [[take_turn(each, name) for each in connections] for _ in range(N_TURNS)]
            now, then = np.min(turns, axis=0)
            median = np.median(np.divide(*np.transpose(turns)))
            print(
                f"{name:<14}{show(now):>9} against {show(then):>9}: {now / then:.3f} "
                f"by the best turns, {median:.3f} by the median pair",
                flush=True,
            )
        for connection in connections:
            connection.send(None)


if __name__ == "__main__":
    main(*sys.argv[1:] or sys.exit(__doc__))
