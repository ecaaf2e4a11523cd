"""The `thinwire` command. Each subcommand imports what it needs, so that help is instant."""

import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NoReturn

import typer

import thinwire as tw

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

    if find_spec("torch") is None:
        _fail("the demo needs PyTorch. Install it with: pip install 'thinwire[torch]'")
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


def _fail(message: str) -> NoReturn:
    typer.echo(f"thinwire: {message}", err=True)
    raise typer.Exit(1)
