"""Recorded kernel calls, and the threads that share them."""

import os
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from numba import int64, uint64
from support.codecs import MAIN_CODECS, normal
from support.threads import eager_threads, threads

import thinwire as tw
from thinwire._kernels.cpu import crew
from thinwire._kernels.cpu.addresses import address_of
from thinwire._kernels.cpu.jit import kernel, reads, writes
from thinwire._kernels.cpu.programs import Program
from thinwire.codecs.recipe import Recipe
from thinwire.codecs.recorded import OnRepeat

WORD = np.dtype(np.uint64)


@kernel(reads(WORD), reads(WORD), uint64, writes(WORD), int64, int64)
def add(left, right, number, out, first, last):
    flags = np.uint64(0)
    for i in range(first, last):
        out[i] = left[i] + right[i] + number
        flags |= out[i]
    return flags


@kernel(writes(np.int64), int64, int64)
def note_shares(firsts, first, last):
    firsts[first:last] = first


def three_additions(count, safe=2**64 - 1):
    """`out = 2 * x[1:] + constant + 2 * number`, by way of two scratch arrays."""

    def launch(x, out, third):
        number = third.number
        x, constant = x.array((count + 1,), WORD)[1:], np.arange(count, dtype=WORD)
        first, second = np.empty(count, WORD), np.empty(count + 3, WORD)[3:]
        crew.run(add, count, 8 * count, x, constant, number, first, safe=2**64 - 1)
        crew.run(add, count, 8 * count, first, x, 0, second, safe=2**64 - 1)
        zeros = np.zeros(count, WORD)
        crew.run(add, count, 8 * count, second, zeros, number, out.array((count,), WORD), safe=safe)

    return Program(launch, 3)


def without_programs():
    return mock.patch.object(OnRepeat, "program", return_value=None)


def expected(x, number):
    return 2 * x[1:] + np.arange(len(x) - 1, dtype=WORD) + np.uint64(2 * number % 2**64)


@pytest.mark.parametrize("count", [1, 100, crew.STACK_SCRATCH // 16, 300_000])
def test_a_program_runs_on_other_memory_and_numbers_from_many_threads_at_once(count):
    program = three_additions(count)

    def run(number):
        x = np.random.default_rng(number).integers(99, size=count + 1, dtype=WORD)
        for given in (x, address_of(x)) * 10:
            program.run(given, out := np.empty(count, WORD), number)
            np.testing.assert_array_equal(out, expected(x, number))

    with threads(3), ThreadPoolExecutor(4) as executor:
        assert len([*executor.map(run, [0, 1, 2**56, 2**63, 2**64 - 1])]) == 5


@pytest.mark.parametrize("at", [1, 50, 100])
def test_flags_above_the_safe_ones_are_reported_from_any_share(at):
    with eager_threads(3):
        program, x = three_additions(100, safe=127), np.zeros(101, WORD)
        assert not program.run(x, np.empty(100, WORD), 0)
        x[at] = 64
        assert program.run(x, np.empty(100, WORD), 0)


def test_a_call_that_interrupts_a_recording_is_made_and_not_recorded():
    def launch(x, out):
        """A signal's handler, or a finaliser, may run anywhere in here."""
        crew.run(add, 5, 0, x.array((5,), WORD), ones, 0, out.array((5,), WORD))
        crew.run(add, 5, 0, ones, ones, 0, own)
        interrupted.extend([own.tolist(), tw.reduce(np.ones((7, 11)), "sum")])

    ones, own, out, interrupted = np.ones(5, WORD), np.zeros(5, WORD), np.zeros(5, WORD), []
    program = Program(launch, 2)
    assert interrupted == [[2] * 5, 77]
    own[:] = 0
    program.run(ones * 3, out)
    assert (out.tolist(), own.tolist()) == ([4] * 5, [0] * 5)


def test_a_number_that_equals_an_address_stays_a_number():
    def launch(x, out):
        """Where the heap lies low, a count may."""
        x, scratch = x.array((5,), WORD), np.empty(5, WORD)
        numbers.extend([address_of(scratch), address_of(x)])
        crew.run(add, 5, 0, x, x, numbers[0], scratch)
        crew.run(add, 5, 0, scratch, x, numbers[1], out.array((5,), WORD))

    numbers = []
    Program(launch, 2).run(np.ones(5, WORD), out := np.empty(5, WORD))
    assert out.tolist() == [3 + sum(numbers)] * 5


def test_the_arrays_of_a_failed_recording_can_be_shown_as_a_traceback_may():
    def launch(x, *_):
        array = x.array((3, 2**20), WORD, (-(2**23), 8))
        raise KeyboardInterrupt(array)

    with pytest.raises(KeyboardInterrupt) as caught:
        Program(launch, 2)
    assert "[0, 0, 0, ..., 0, 0, 0]" in repr(caught.value)
    assert not crew.recorder.get()


def shares_taken(nbytes):
    program = Program(
        lambda out: crew.run(note_shares, 8, nbytes, out.array((8,), np.dtype(np.int64))), 1
    )
    firsts = np.empty(8, np.int64)

    def run():
        program.run(firsts)
        return len({*firsts.tolist()})

    return run


def test_a_job_is_shared_among_as_many_threads_as_are_allowed():
    run = shares_taken(1 << 30)
    for count in 2, 1, 4:
        with threads(count):
            assert max(run() for _ in range(20)) == count


def test_short_jobs_wake_a_thread_only_if_they_follow_each_other_closely(monkeypatch):
    run = shares_taken(crew.LONG_JOB - 1)
    with threads(2):
        while crew.board[crew._LINGERING] > 0:
            time.sleep(0.001)
        for _ in range(5):
            time.sleep(2 * crew._CLOSE)
            assert run() == 1
        monkeypatch.setattr(crew, "_CLOSE", 60)
        assert run() == 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_call_shares_its_own():
    run = shares_taken(1 << 30)
    with threads(2):
        run()
        crew.board[crew._IN_USE] = 1
        if not (child := os.fork()):
            os._exit(run())
        crew.board[crew._IN_USE] = 0
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2


@pytest.mark.parametrize("codec", [*MAIN_CODECS, tw.Cast("float32")], ids=str)
@pytest.mark.parametrize("shape", [(), (3, 50), (700, 900)], ids=str)
def test_recorded_packets_are_those_that_take_no_program(codec, shape):
    for seed in range(4):
        x = normal(shape, seed=seed)
        with without_programs():
            stored = bytes(tw.encode(x, codec, seed))
            decoded = tw.decode(stored)
        strided = np.stack([x, x], -1)[..., 0]
        for given in x, torch.from_numpy(x), strided:
            packet = tw.encode(given, codec, seed)
            assert bytes(packet) == stored
        np.testing.assert_array_equal(tw.decode(packet), decoded)
        strided[...] = 0
        np.testing.assert_array_equal(tw.decode(stored, strided), decoded)


@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        ("onebit:ef=vanilla", "float32"),
        ("onebit:ef=vanilla,momentum=0.9", "float16"),
        ("topk:0.1,ef=vanilla", "float16"),
        ("topk:0.1,momentum=0.5", "float32"),
        ("randomk:0.01,ef=vanilla", "float32"),
        ("randomk:0.01,momentum=0.9", "float64"),
        ("dither:7,ef=vanilla,momentum=0.9", "float32"),
        ("rotated:bits=4,ef=vanilla", "bfloat16"),
        ("cast:ef=vanilla", "float32"),
        ("lowrank:4", "float32"),
    ],
)
@pytest.mark.parametrize("shape", [(3, 50), (700, 90)], ids=str)
def test_recorded_steps_are_those_that_take_no_program(spec, dtype, shape):
    inputs = [normal(shape, seed=seed).astype(dtype) for seed in range(12)]
    inputs[0][0, 0], inputs[4][-1, -1], inputs[6][1, 1] = np.inf, np.nan, -np.inf
    if dtype == "float16":  # with a residual these leave its range
        inputs[8][...] = inputs[9][...] = 40_000

    def history():
        codec, found = tw.codec(spec), []
        for seed, x in enumerate(inputs):
            for key in "ab":
                found.append(bytes(tw.encode(x if key == "a" else x[::-1], codec, seed, key=key)))
            found.append(bytes(tw.encode({"c": x}, codec, seed)) if "momentum" not in spec else 0)
            if seed == 2:
                codec = pickle.loads(pickle.dumps(codec))
            found.append(codec.state_dict())
        return found

    with without_programs():
        wanted = history()
    np.testing.assert_equal(history(), wanted)

    tw.encode(inputs[1], codec := tw.codec(spec), key="a")
    with mock.patch.object(Recipe, "encode", side_effect=AssertionError("a step in Python")):
        tw.encode(inputs[2], codec, key="a")


def test_a_recorded_step_converts_a_loaded_state_of_other_units():
    codec, x = tw.codec("topk:0.5,ef=vanilla"), np.float32([4, 1])
    for _ in range(3):
        tw.encode(x, codec, key="x")
    saved = codec.state_dict()
    saved["tensors"]["x"]["state"]["residual"][0]["unit"] = 2.0
    codec.load_state_dict(saved)
    assert tw.decode(tw.encode(x, codec, key="x")).tolist() == [0, 1 + 2 * 3]


def test_tensors_whose_memory_is_not_their_values_are_not_read_by_address():
    x = torch.arange(6.0)
    assert tw.reduce(x._neg_view(), "sum") == -15
    assert tw.decode(tw.encode(x._neg_view(), "cast")).equal(-x)
    for call in lambda y: tw.encode(y, "cast"), lambda y: tw.reduce(y, "sum"):
        with pytest.raises(TypeError, match="dense tensor"):
            call(x.to_sparse())


@pytest.mark.parametrize("codec", ["cast", "none", "topk:0.5"])
def test_a_packet_whose_payload_was_cut_is_refused(codec):
    packet = tw.encode(np.ones(100, np.float32), codec)
    packet.payload = packet.payload[:-1]
    for _ in range(2):
        with pytest.raises(tw.DecodeError, match="the payload has"):
            tw.decode(packet)
