"""What every command shares: one report, as text or as JSON, and the exit codes."""

import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from autodispatch._errors import RouteError

CHECK_FAILED, BAD_INPUT = 1, 2


class Report(NamedTuple):
    data: dict[str, Any]
    blocks: Sequence[str | Table]
    passed: bool = True

    def deliver(self, as_json: bool) -> None:
        if as_json:
            typer.echo(json.dumps(self.data, indent=2))
        else:
            # Text from a file is never markup, and lines stay whole for copying and grep.
            console = Console(markup=False, highlight=False, emoji=False)
            for block in self.blocks:
                console.print(block, soft_wrap=isinstance(block, str))
        if not self.passed:
            raise typer.Exit(CHECK_FAILED)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, n_labels: int = 1) -> Table:
    """The columns after the first `n_labels` hold figures."""
    made = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, heading in enumerate(headings):
        made.add_column(heading, justify="left" if index < n_labels else "right", overflow="fold")
    for row in rows:
        made.add_row(*row)
    return made


@contextmanager
def plain_messages() -> Iterator[None]:
    """Warnings and the user's mistakes become one line each on stderr."""

    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        typer.echo(f"warning: {message}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except (ValueError, OSError, RouteError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(BAD_INPUT) from None
