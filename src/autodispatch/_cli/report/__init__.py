"""`autodispatch report`: all that we would ask of someone whose machine we cannot reach."""

import json
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import typer

from autodispatch._cli.output import Report
from autodispatch._cli.report import isolation, parts, privacy
from autodispatch._storage import write_atomically

#: In order, each with its share of the time that is left when it begins.
_PARTS: dict[str, tuple[parts.Part, float]] = {
    "versions": (parts.versions, 0.0),
    "doctor": (parts.doctor, 0.0),
    "agreement": (parts.agreement, 0.25),
    "calibration": (parts.calibration, 0.45),
    "verify": (parts.verify, 0.6),
    "benchmarks": (parts.benchmarks, 0.9),
}
#: A part that overruns by this much has hung. Compiling with nothing cached takes less.
_GRACE_SECONDS = 180


def write(output: Path, budget: float) -> Report:
    """Even when interrupted, it writes the parts that are done."""
    deadline = perf_counter() + budget
    done: dict[str, dict[str, Any]] = {}
    document = {
        "format": "autodispatch-report",
        "version": 1,
        "date": datetime.now(UTC).date().isoformat(),
        "budget": budget,
        "parts": done,
    }
    try:
        with TemporaryDirectory() as folder:
            for name, (part, share) in _PARTS.items():
                typer.echo(f"{name}...", err=True)
                seconds = share * max(deadline - perf_counter(), 0.0)
                outcome = isolation.run(part, seconds, Path(folder), seconds + _GRACE_SECONDS)
                done[name] = privacy.anonymous(outcome)
    finally:
        write_atomically(output, f"{json.dumps(document, indent=1)}\n".encode())
    errors = {name: outcome["error"] for name, outcome in done.items()}
    lines = [f"no  {name}: {error}" if error else f"ran {name}" for name, error in errors.items()]
    data = {"path": str(output), "errors": errors}
    return Report(data, [*lines, f"Wrote {output}. Nothing has been sent or installed."])
