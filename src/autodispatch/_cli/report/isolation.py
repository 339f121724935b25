"""Runs a part in a process of its own, which a crash, a hang or a lost GPU cannot outlive."""

import multiprocessing
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

from autodispatch._cli.report.parts import Part, described

# The parent never starts CUDA, so a fork is safe, and saves importing everything again.
_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


def run(part: Part, seconds: float, folder: Path, limit_seconds: float) -> dict[str, Any]:
    """What the part found before it ended, its warnings, and the error that ended it, if any."""
    began = perf_counter()
    outcome: dict[str, Any] = {"error": None, "warnings": [], "results": {}}
    ours, theirs = _CONTEXT.Pipe(duplex=False)
    child = _CONTEXT.Process(target=_work, args=(part, seconds, folder, theirs))
    with ours:
        with theirs:
            child.start()
        try:
            while ours.poll(max(began + limit_seconds - perf_counter(), 0)):
                kind, content = ours.recv()
                if kind == "end":
                    outcome |= content
                    break
                if kind == "warning":
                    outcome["warnings"].append(content)
                else:
                    outcome["results"] |= content
            else:
                outcome["error"] = f"it was stopped after {limit_seconds:.0f} s"
        except (EOFError, OSError):
            child.join()
            outcome["error"] = f"its process ended with code {child.exitcode}"
        finally:
            child.kill()
            child.join()
    return {"seconds": round(perf_counter() - began, 1), **outcome}


def _work(part: Part, seconds: float, folder: Path, parent: Connection) -> None:
    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        parent.send(("warning", str(message)))

    warnings.simplefilter("default")
    warnings.showwarning = show
    ending: dict[str, Any] = {}
    try:
        for found in part(seconds, folder):
            parent.send(("results", found))
    except Exception as error:  # To find those that we did not foresee is the point.
        frames = traceback.walk_tb(error.__traceback__)
        lines = [f"{frame.f_globals.get('__name__')}:{line}" for frame, line in frames]
        ending = {"error": described(error), "traceback": lines}
    parent.send(("end", ending))
