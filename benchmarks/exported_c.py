"""One row of `policy` from exported C, beside the same row from Python."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from jobs import JOBS
from race import race, show
from runners import ours

#: So many that the cost of ctypes vanishes.
N_CALLS = 1000
#: In a file of its own, so that the compiler cannot see that every call is the same.
LOOP = f"""\
#include "policy.h"
void repeat(const float *x, float *y) {{ for (int i = 0; i < {N_CALLS}; i++) policy(x, y); }}
"""


def measure():
    if shutil.which("cc") is None:
        yield "skipped: there is no C compiler"
        return
    job = JOBS["policy"]
    net, x = ours.chain(job), job.x
    with tempfile.TemporaryDirectory() as folder:
        net.to_c(Path(folder, "policy.c"))
        Path(folder, "loop.c").write_text(LOOP)
        flags = ["-O3", "-march=native", "-shared", "-fPIC", "-o", "policy.so"]
        subprocess.run(["cc", *flags, "policy.c", "loop.c", "-lm"], cwd=folder, check=True)
        repeat = ctypes.CDLL(str(Path(folder, "policy.so"))).repeat
    y = np.empty_like(net(x))
    pointers = [ctypes.c_void_p(each.ctypes.data) for each in (x, y)]
    seconds = race({"c": lambda: repeat(*pointers), "python": lambda: net(x)}, 2)
    in_c, in_python = seconds["c"] / N_CALLS, seconds["python"]
    yield f"policy from C / from Python: {in_c / in_python:.2f} (at most 2)"
    yield f"{show(in_c)} and {show(in_python)}; they differ by {abs(y - net(x)).max():.1e}"
