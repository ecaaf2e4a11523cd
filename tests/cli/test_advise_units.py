import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinwire.cli.advise_units import bits_per_second, parameter_count, round_trip, seconds, show

SPELLINGS = {
    (parameter_count, 1.3e9): "1.3B|1.3b| 1.3 B |1,3B|1.3bn|1.3 Billion|1300M|1.3G|1.3e9|1.3E+09",
    (parameter_count, 350e6): "350M|350m|.35B|350 million parameters|350M params|350\u00a0M",
    (parameter_count, 124_439_808): "124439808|124,439,808|124_439_808|124\u202f439\u202f808",
    (parameter_count, 118e3): "118k|118K|118,000|118 thousand",
    (seconds, 0.25): "250ms|250 MS|0.25s|0,25 s|0,250s|250 milliseconds|250000\u00b5s|250000us",
    (seconds, 0.5): "2it/s|2 steps per second|0.5s/it|500 ms per step|0.5 secs|5e-1s",
    (seconds, 90): "1.5min|1.5 mins|1.5 minutes|90 seconds",
    (bits_per_second, 1e9): "1Gbit|1gbit|1 GBIT/S|1Gb/s|1gbps|1GbE|1 gigabit|1000 Mbps|125MB/s",
    (bits_per_second, 8e8): "100 MBps|100MB/s|100 mB/s|100 mBps",
    (round_trip, 0.05): "50ms|50 MS|0,05 s",
    (round_trip, 0): "0|0ms|0.0 s",
    (bits_per_second, 1e8): "100 Mbps|100Mbits/sec|100 megabits per second|12.5 MByte/s|1e8 bps",
    (bits_per_second, 8 * 2**20): "1MiB/s|1024 KiB/s|8 Mibit/s",
}


@pytest.mark.parametrize(("read", "value"), SPELLINGS)
def test_every_spelling_gives_the_value(read, value):
    for text in SPELLINGS[read, value].split("|"):
        assert read(text) == pytest.approx(value), text


@pytest.mark.parametrize(
    ("read", "texts", "message"),
    [
        (
            bits_per_second,
            "100mb|100MB|100Mb|100mb/s|100MBPS|100|100m",
            "100Mbit or 100MB/s",
        ),
        (bits_per_second, "1G|1 g|1GB|1G/s", "could be bits or bytes; write 1Gbit or 1GB/s"),
        (bits_per_second, "fast|1 parsec|-1Gbit||nan|1Gbit 2Gbit|1ibit", "cannot read"),
        (bits_per_second, "1e999Gbit|1bit/s", "outside the range"),
        (seconds, "250", "no unit; write 250ms or 250s"),
        (round_trip, "50", "no unit; write 50ms or 50s"),
        (round_trip, "2min", "outside the range"),
        (seconds, "1,200ms", "write 1200 or 1.200"),
        (seconds, "2m|1.2.3s|1 2s|2ss|inf s", "cannot read"),
        (seconds, "0s|0 it/s", "more than zero"),
        (parameter_count, "7", "no unit; write 7M or 7B"),
        (parameter_count, "350MB|1.3 GiB", "size in bytes"),
        (parameter_count, "8x7B|1,23,456|1.300.000", "cannot read"),
    ],
)
def test_what_could_be_misread_gets_a_message(read, texts, message):
    for text in texts.split("|"):
        with pytest.raises(ValueError, match=message):
            read(text)


@settings(derandomize=True, deadline=None)
@given(st.from_regex(r"[0-9.,e_ +-]{0,6}(?i:[kmgt]?i?(b|bit|s|it)?(ps|/s)?)", fullmatch=True))
def test_any_text_gives_a_sane_value_or_is_quoted_back(text):
    for read in (parameter_count, seconds, bits_per_second):
        try:
            outcome = read(text)
        except ValueError as error:
            outcome = str(error)
        assert repr(text) in outcome if isinstance(outcome, str) else 0 < outcome <= 1e15


def test_shown_values_round_into_the_next_unit():
    units = {" ms": 1e-3, " s": 1}
    shown = [show(value, units) for value in (0.00025, 0.2504, 0.9999, 1234.5)]
    assert shown == ["0.25 ms", "250 ms", "1 s", "1230 s"]
