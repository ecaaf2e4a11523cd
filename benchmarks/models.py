"""Whole models: exact differences of real steps of DistilGPT2, and the cost of many tensors."""

from functools import partial

import numpy as np
import torch
import zstandard

import thinwire as tw
from benchmarks.links import median_times, on_links
from benchmarks.runs import launch
from benchmarks.sites.pace import steady_seconds
from benchmarks.timing import best_times, print_table
from examples.finetune_distilgpt2 import MODEL, datasets

STEPS = 1, 6


def real_steps():
    """For each of `STEPS` of AdamW on float32 weights, those before and after it in bfloat16."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model, (examples, _) = AutoModelForCausalLM.from_pretrained(MODEL), datasets()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)

    def rounded():
        return {name: each.detach().bfloat16() for name, each in model.named_parameters()}

    for step in range(1, max(STEPS) + 1):
        ids = torch.stack([each["input_ids"] for each in examples[2 * step : 2 * step + 2]])
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        before = step in STEPS and rounded()
        optimizer.step()
        if before:
            yield step, before, rounded()


def _bits(state):
    return [each.view(-1).view(torch.int16).numpy() for each in state.values()]


def thinwire_sender(old, new):
    return bytes(tw.encode(new, "exact", base=old))


def indices_sender(old, new):
    changed = (np.flatnonzero(a != b) for a, b in zip(_bits(old), _bits(new), strict=True))
    return [(at.astype(np.int32), b[at]) for at, b in zip(changed, _bits(new), strict=True)]


def torch_indices_sender(old, new):
    pairs = [[*map(torch.from_numpy, pair)] for pair in zip(_bits(old), _bits(new), strict=True)]
    changed = ((b, (a != b).nonzero()[:, 0]) for a, b in pairs)
    return [(at.int().numpy(), b[at].numpy()) for b, at in changed]


def indices_receiver(update, state, _):
    for (at, values), own in zip(update, _bits(state), strict=True):
        own[at] = values


def xor_sender(old, new, level=1):
    compress = zstandard.ZstdCompressor(level).compress
    return [compress(a ^ b) for a, b in zip(_bits(old), _bits(new), strict=True)]


def xor_receiver(update, state, _):
    decompress = zstandard.ZstdDecompressor().decompress
    for part, own in zip(update, _bits(state), strict=True):
        own ^= np.frombuffer(decompress(part), np.int16)


def _nbytes(update):
    return (
        sum(map(_nbytes, update)) if isinstance(update, list | tuple) else memoryview(update).nbytes
    )


WAYS = {
    "thinwire": (thinwire_sender, lambda update, own, _: tw.decode(update, own, base=own)),
    "thinwire, with `after`": (
        thinwire_sender,
        lambda update, own, after: tw.decode(update, own, base=own, after=after),
    ),
    "PyTorch's `nonzero`": (torch_indices_sender, indices_receiver),
    "NumPy's `nonzero`": (indices_sender, indices_receiver),
    "XOR, zstd level 1": (xor_sender, xor_receiver),
    "XOR, zstd level 9": (partial(xor_sender, level=9), xor_receiver),
}


def differences(old, new):
    changed = sum(np.count_nonzero(a != b) for a, b in zip(_bits(old), _bits(new), strict=True))
    flat = np.concatenate(_bits(old))
    print(f"{changed / flat.size:.2%} of {flat.size:,} values changed")
    spare, live = flat.copy(), {name: each.clone() for name, each in old.items()}
    calls, sizes = {"copy": lambda: np.copyto(spare, flat)}, {}
    for name, (send, receive) in WAYS.items():
        there, back = send(old, new), send(new, old)
        sizes[name] = _nbytes(there)
        for update, after, expected in (there, back, new), (back, there, old):
            receive(update, live, after)
            assert all(map(np.array_equal, _bits(live), _bits(expected)))
        calls[name, "send"] = lambda send=send: send(old, new)
        calls[name, "receive"] = lambda r=receive, a=there, b=back: (r(a, live, b), r(b, live, a))
    times = best_times(calls, rounds=7)
    print(f"a copy takes {1e3 * times['copy']:.1f} ms")
    for name, size in sizes.items():
        sending, receiving = (times[name, each] / times["copy"] for each in ("send", "receive"))
        yield name, size / 1e6, 8 * size / changed, sending, receiving / 2


def many_tensors():
    """A dict's time over that of one array of its values, as it is and less 5 us a tensor."""
    means = iter([*launch("benchmarks.models:mean_times")])
    for codec, inputs in _cases():
        count, stored = (
            len(inputs["state"]),
            {n: bytes(tw.encode(x, codec)) for n, x in inputs.items()},
        )
        encoding = best_times(
            {n: lambda x=x, c=codec: bytes(tw.encode(x, c)) for n, x in inputs.items()}, 0.3
        )
        decoding = best_times({n: partial(tw.decode, x) for n, x in stored.items()}, 0.3)
        cells = (
            f"{t['state'] / t['flat']:.2f} ({max(t['state'] - 5e-6 * count, 0) / t['flat']:.2f})"
            for t in (encoding, decoding, next(means))
        )
        yield f"{count:,}", codec, *cells


def _cases(values=20_480_000):
    flat = torch.randn(values // 64, 64)
    for count in 100, 10_000:
        state = {f"layer.{i}.weight": each.clone() for i, each in enumerate(flat.chunk(count))}
        for codec in "exact", "rotated:bits=4", "onebit", "topk:k=0.01":
            yield codec, {"flat": flat, "state": state}


def mean_times():
    """On each rank."""
    group = tw.Group.torch()
    for codec, inputs in _cases():
        # Each kind repeats, as a group keeps its buffers only then.
        yield {n: median_times({n: partial(group.mean, x, codec)}, 5)[n] for n, x in inputs.items()}


def far_means():
    """On each rank: a small model's mean, by a loop, flattened by hand, and in one call."""
    group, state = tw.Group.torch(), {f"{i}": torch.randn(32, 64) for i in range(102)}
    calls = {
        "a call for each tensor": lambda: [group.mean(x, "rotated") for x in state.values()],
        "flattened by hand": lambda: group.mean(torch.cat([*state.values()]), "rotated"),
        "one call": lambda: group.mean(state, "rotated", weight=1),
    }
    for name, call in calls.items():
        is_loop = name.endswith("tensor")
        yield name, steady_seconds(call, 1 if is_loop else 3, least_steps=1 if is_loop else 4)


def main():
    tw.set_threads(1)
    torch.set_num_threads(1)
    header = ["", "MB", "Bits per change", "Encoding, copies", "Applying in place, copies"]
    for step, old, new in real_steps():
        print_table(f"Step {step} of DistilGPT2", header, [*differences(old, new)])
    header = ["Tensors", "Codec", "`encode`", "`decode`", "`group.mean`"]
    print_table("A dict's time over one array's", header, many_tensors())
    far = on_links("benchmarks.models:far_means", mbit=100, round_trip=0.05)
    print_table("The mean of 102 tensors at 100 Mbit/s and 50 ms", ["", "Seconds"], far)


if __name__ == "__main__":
    main()
