import json

import numpy as np
import pytest
from support.codecs import MAIN_CODECS, normal
from typer.testing import CliRunner

import thinwire as tw
from thinwire.cli import app

STORED = bytes(tw.encode(normal((64, 512)), tw.Rotated(4), seed=1))


@pytest.fixture
def inspect(tmp_path):
    def run(content, *options):
        (tmp_path / "packet").write_bytes(content)
        return CliRunner().invoke(app, ["inspect", str(tmp_path / "packet"), *options])

    return run


def test_a_packet_is_described(inspect):
    assert inspect(STORED).output.splitlines() == [
        "Codec           rotated:bits=4",
        "Shape           (64, 512)",
        "Dtype           float32",
        "Size            16,710 bytes (131,072 when decoded)",
        "Bits per value  4.08",
    ]


@pytest.mark.parametrize("codec", MAIN_CODECS, ids=str)
def test_json_for_scripts(inspect, codec):
    stored = bytes(tw.encode(normal((40, 50)), codec))
    assert json.loads(inspect(stored, "--json").output) == {
        "codec": str(codec),
        "shape": [40, 50],
        "dtype": "float32",
        "values": 2000,
        "bytes": len(stored),
        "decoded_bytes": 8000,
        "bits_per_value": len(stored) / 250,
    }


def test_an_empty_array_has_no_bits_per_value(inspect):
    stored = bytes(tw.encode(np.zeros((0, 3), np.float32), "rotated"))
    assert json.loads(inspect(stored, "--json").output)["bits_per_value"] is None
    assert "the array is empty" in inspect(stored).output


def test_a_packet_past_the_limit_of_decode_is_described(inspect):
    packet = tw.Packet(tw.RandomK(1), np.dtype("f4"), (2**40,), 0, np.zeros(4, np.uint8))
    assert json.loads(inspect(bytes(packet), "--json").output)["values"] == 2**40


def test_a_model_is_listed_and_its_names_stay_text(inspect):
    name, weight = "[red]\x1b[2J\n\ud800", normal((64, 512))
    old = {"a": [weight, weight], name: np.zeros(100, np.int64)}
    stored = bytes(tw.encode(old, tw.Rotated(4)))
    assert inspect(stored).output.splitlines()[1:3] == ["Arrays          3", "Base            none"]
    assert inspect(stored).output.splitlines()[-3:] == [
        "       16,648  lossy   float32   64 x 512            'a/0'",
        "            0  tied    float32   64 x 512            'a/1'",
        "          800  exact   int64     100                 '[red]\\x1b[2J\\n\\ud800'",
    ]
    new = old | {name: np.eye(1, 100, dtype=np.int64)[0]}
    facts = json.loads(inspect(bytes(tw.encode(new, "exact", base=old)), "--json").output)
    assert (len(facts["base"]), facts["values"]) == (16, 64 * 512 + 100)
    assert [(each["name"], each["bytes"]) for each in facts["arrays"][1:]] == [
        ("a/1", 0),
        (name, 7),
    ]


def assert_fails_in_one_line(result, cause):
    assert result.exit_code == 1
    [line] = result.output.splitlines()
    assert line.startswith("thinwire: ")
    assert cause in line


@pytest.mark.parametrize("options", [(), ("--json",)])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a\nb\n\x1b[2J", "not a thinwire packet"),
        (b"", "only 0 bytes"),
        (STORED[:-1], "truncated"),
        (STORED[:-1] + bytes([STORED[-1] ^ 1]), "checksum"),
    ],
    ids=["text", "empty", "truncated", "corrupted"],
)
def test_what_is_not_a_packet_gets_one_line(inspect, content, cause, options):
    assert_fails_in_one_line(inspect(content, *options), cause)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("missing", "No such file"), (".", "Is a directory"), ("/dev/zero", "not a thinwire packet")],
)
def test_what_is_not_a_file_gets_one_line(path, cause):
    assert_fails_in_one_line(CliRunner().invoke(app, ["inspect", path]), cause)
