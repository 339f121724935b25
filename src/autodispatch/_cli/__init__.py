"""The `autodispatch` command."""

from autodispatch._cli.commands import app


def main() -> None:
    app(prog_name="autodispatch")
