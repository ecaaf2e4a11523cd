"""Running the check, and printing it on each machine."""

import os
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table

from thinwire.cli.advise_units import show_speed, show_time
from thinwire.cli.check.diagnosis import hints, obstacles
from thinwire.cli.check.probes import Findings, Meeting


def run_check(patience: float) -> bool:
    """Say whether the ranks can train together."""
    meeting = Meeting(os.environ["MASTER_ADDR"], patience)
    findings = meeting.connect()
    machines = [each.machine for each in findings.facts]
    prints = machines.index(machines[meeting.rank]) == meeting.rank
    console = Console(markup=False, highlight=False, emoji=False, quiet=not prints)
    console.print(_ranks(findings))
    if not (found := obstacles(findings)):
        findings = findings._replace(links=meeting.measure(findings.facts))
        console.print(_links(findings))
    for sentence in [*found, *hints(findings)]:
        console.print(f"- {_printable(sentence)}", soft_wrap=True)
    verdict = "These ranks cannot train together yet." if found else _verdict(findings)
    console.print(verdict, style="bold", soft_wrap=True)
    meeting.part()
    return not found


def _printable(text: str) -> str:
    """Other machines chose some of it."""
    return "".join(each if each.isprintable() else "?" for each in text)


def _table(titles: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    for title in titles:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(_printable(str(cell)) for cell in row))
    return table


def _ranks(findings: Findings) -> Table:
    return _table(
        ["Rank", "Host", "Offers", "Interface", *findings.facts[0].versions],
        (
            [rank, each.host, each.address or "none", each.interface, *each.versions.values()]
            for rank, each in enumerate(findings.facts)
        ),
    )


def _links(findings: Findings) -> Table:
    return _table(
        ["Ranks", "Both ways at once", "Round trip"],
        (
            [f"{first} and {second}", show_speed(link.speed), show_time(link.round_trip)]
            for (first, second), link in findings.links.items()
        ),
    )


def _verdict(findings: Findings) -> str:
    speeds, round_trips = zip(*findings.links.values(), strict=True)
    workers = max(len({each.machine for each in findings.facts}), 2)
    link, latency = show_speed(min(speeds)), show_time(max(round_trips))
    return (
        "These ranks can train together. To see how fast, add your --parameters and --step-time "
        f"to:\nthinwire advise --workers {workers} --link {link} --latency {latency}"
    )
