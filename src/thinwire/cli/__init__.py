"""The `thinwire` command. Each subcommand imports what it needs, so that help is instant."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import thinwire as tw
from thinwire import extras

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Distributed training over slow links: the same loss for a fraction of the traffic."""


@app.command()
def demo(
    steps: Annotated[int, typer.Option(min=1, help="Training steps of each run.")] = 150,
    mbit: Annotated[
        int, typer.Option(min=1, max=100_000, help="Each rank's link, in Mbit/s.")
    ] = 100,
    codec: Annotated[
        str | None, typer.Option(help="Another codec than the default, such as rotated:bits=2.")
    ] = None,
    picture: Annotated[
        Path, typer.Option(dir_okay=False, help="Where to save the chart of loss against time.")
    ] = Path("thinwire-demo.png"),
) -> None:
    """Train a small model over a slow link, with plain DDP and with thinwire, and compare."""
    from thinwire.cli.demo import run_demo

    if not extras.is_installed("torch"):
        _fail(extras.advice("torch", "the demo"))
    if codec is not None:
        try:
            tw.codec(codec)
        except (TypeError, ValueError) as error:
            raise typer.BadParameter(str(error), param_hint="--codec") from None
    # Unwind as Ctrl-C does, which restores the cursor and removes temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        run_demo(steps, mbit, codec, picture)
    except tw.ThinwireError as error:
        _fail(str(error))


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(readable=False, help="A file of bytes(packet).")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show a stored packet's codec, shape, dtype, size and bits per value."""
    from thinwire.cli.inspection import as_text, facts_of

    try:
        facts = facts_of(file)
    except OSError as error:
        _fail(f"{file}: {error.strerror}")
    except tw.DecodeError as error:
        _fail(f"{file}: {error}")
    typer.echo(json.dumps(facts) if as_json else as_text(facts))


def _fail(message: str) -> NoReturn:
    typer.echo(f"thinwire: {message}", err=True)
    raise typer.Exit(1)
