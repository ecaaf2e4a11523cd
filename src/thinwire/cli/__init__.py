"""The `thinwire` command. Each subcommand imports what it needs, so that help is instant."""

import json
import os
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

import thinwire as tw
from thinwire import extras
from thinwire.cli import advise_units
from thinwire.cli.advise_model import Embedding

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
    """Train a small model over a slow link, with plain DDP, thinwire and Trickle, and compare."""
    from thinwire.cli.demo import run_demo
    from thinwire.codecs.wrappers import codec_or_mode

    if not extras.is_installed("torch"):
        _fail(extras.advice("torch", "the demo"))
    if codec is not None:
        try:
            codec_or_mode(codec)
        except (TypeError, ValueError) as error:
            raise typer.BadParameter(str(error), param_hint="--codec") from None
    # Unwind as Ctrl-C does, which restores the cursor and removes temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        run_demo(steps, mbit, codec, picture)
    except tw.ThinwireError as error:
        _fail(str(error))


def _quantity(read: Callable[[str], float], metavar: str, meaning: str) -> Any:
    def parse(text: str) -> float:
        try:
            return read(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None

    return typer.Option(parser=parse, metavar=metavar, help=meaning)


class _WithSpacedUnits(TyperCommand):
    """Reads `--link 1 Gbps` as if it had been quoted."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if (
                re.match(r"[^\W\d]|/", word)
                and joined
                and re.match(r"(--[\w-]+=)?\.?\d", joined[-1])
            ):
                joined[-1] += f" {word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


@app.command(cls=_WithSpacedUnits)
def advise(
    parameters: Annotated[
        int, _quantity(advise_units.parameter_count, "COUNT", "Trained parameters: 350M, 1.3B.")
    ],
    step_time: Annotated[
        float, _quantity(advise_units.seconds, "TIME", "A step on one worker alone: 250ms, 1.2s.")
    ],
    workers: Annotated[
        int | None,
        typer.Option(min=2, max=10**6, help="Machines, each with a link; torchrun's ranks."),
    ] = None,
    link: Annotated[
        float | None,
        _quantity(
            advise_units.bits_per_second, "SPEED", "1Gbit, 100Mbps, 125MB/s; torchrun measures it."
        ),
    ] = None,
    latency: Annotated[
        float | None,
        _quantity(advise_units.round_trip, "TIME", "A round trip, as ping shows it: 50ms."),
    ] = None,
    device: Annotated[str, typer.Option(help="Where the gradients are, such as cuda.")] = "cpu",
    embedding: Annotated[
        tuple[int, int, int] | None,
        _quantity(
            advise_units.count,
            "ROWS WIDTH LOOKUPS",
            "A large table among the parameters, and the ids in one worker's step: 50k 768 4096.",
        ),
    ] = None,
) -> None:
    """Will compression help? Predict the step time with each codec, and the break-even link."""
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if ranks < 2 and None in (workers, link):
        _fail("give --workers and --link, or run on two or more ranks of torchrun to measure them")
    table = Embedding(*embedding) if embedding else None
    if table and table.rows * table.width > parameters:
        _fail(f"a table of {table.rows:,} by {table.width:,} has more values than --parameters")
    if not extras.is_installed("torch"):
        _fail(extras.advice("torch", "advise"))
    if link is not None and int(os.environ.get("RANK", 0)):
        return  # nothing to measure, and the first rank answers
    from thinwire.cli.advice import run_advise

    try:
        run_advise(parameters, step_time, workers or ranks, link, latency, device, table)
    except tw.ThinwireError as error:
        _fail(str(error))


@app.command(cls=_WithSpacedUnits)
def check(
    timeout: Annotated[
        float | None, _quantity(advise_units.seconds, "TIME", "For each other rank; 2min if unset.")
    ] = None,
) -> None:
    """Under torchrun on each machine: why do they not train together yet, or how well will they?"""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "MASTER_ADDR" not in os.environ:
        _fail("run this on each machine as you would your script: torchrun ... -m thinwire check")
    for package in "torch", "psutil":
        if not extras.is_installed(package):
            _fail(extras.advice(package, "check"))
    from thinwire.cli.check.report import run_check

    try:
        raise typer.Exit(0 if run_check(timeout or 120) else 1)
    except tw.ThinwireError as error:
        _fail(str(error))


@app.command()
def inspect(
    file: Annotated[Path, typer.Argument(readable=False, help="A file of bytes(packet).")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show a stored packet's codec, shape, dtype, size and bits per value; or a model's arrays."""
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
