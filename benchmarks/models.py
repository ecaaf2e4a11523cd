"""Whole models: exact differences of real steps of DistilGPT2, and the cost of many tensors."""

import time
from functools import partial

import numpy as np
import torch
import zstandard

import thinwire as tw
from benchmarks.timing import best_times, print_table
from examples.finetune_distilgpt2 import MODEL, datasets

STEPS = 6


def real_steps():
    """The bfloat16 weights before and after the last of some steps of AdamW on float32 ones."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model, (examples, _) = AutoModelForCausalLM.from_pretrained(MODEL), datasets()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
    for step in range(STEPS):
        ids = torch.stack([each["input_ids"] for each in examples[2 * step : 2 * step + 2]])
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        if step >= STEPS - 2:
            yield {name: each.detach().bfloat16() for name, each in model.named_parameters()}


def _bits(state):
    return [each.view(-1).view(torch.int16).numpy() for each in state.values()]


def thinwire_sender(old, new):
    return bytes(tw.encode(new, "exact", base=old))


def indices_sender(old, new):
    """In NumPy, whose `nonzero` is faster here than PyTorch's."""
    changed = (np.flatnonzero(a != b) for a, b in zip(_bits(old), _bits(new), strict=True))
    return [(at.astype(np.int32), b[at]) for at, b in zip(changed, _bits(new), strict=True)]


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
    "`nonzero`, int32 indices and values": (indices_sender, indices_receiver),
    "XOR, zstd level 1": (xor_sender, xor_receiver),
    "XOR, zstd level 9": (lambda old, new: xor_sender(old, new, 9), xor_receiver),
}


def differences():
    old, new = real_steps()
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


def _mean_times(calls):
    """Both ranks run the same calls in the same order, and so cannot use `best_times`."""

    def run(group):
        best = dict.fromkeys(calls, np.inf)
        for _ in range(7):
            for name, call in calls.items():
                began = time.perf_counter()
                call(group)
                best[name] = min(best[name], time.perf_counter() - began)
        return best

    return tw.run_local(run, 2)[0]


def many_tensors(values=20_480_000):
    """A dict's time over that of one array of its values, as it is and less 5 us a tensor."""
    flat = torch.randn(values // 64, 64)
    for count in 100, 10_000:
        state = {f"layer.{i}.weight": each.clone() for i, each in enumerate(flat.chunk(count))}
        for codec in "exact", "rotated:bits=4", "onebit", "topk:k=0.01":
            cells = []
            for timer, use in (
                (best_times, lambda x, codec=codec: lambda: bytes(tw.encode(x, codec))),
                (best_times, lambda x, codec=codec: partial(tw.decode, bytes(tw.encode(x, codec)))),
                (_mean_times, lambda x, codec=codec: lambda group: group.mean(x, codec)),
            ):
                times = timer({"flat": use(flat), "state": use(state)})
                ratios = (
                    each / times["flat"] for each in (times["state"], times["state"] - 5e-6 * count)
                )
                cells.append("{:.2f} ({:.2f})".format(*ratios))
            yield f"{count:,}", codec, *cells


def main():
    tw.set_threads(1)
    torch.set_num_threads(1)
    header = ["", "MB", "Bits per change", "Encoding, copies", "Applying in place, copies"]
    print_table("One step of DistilGPT2", header, differences())
    header = ["Tensors", "Codec", "`encode`", "`decode`", "`group.mean`"]
    print_table("A dict's time over one array's", header, many_tensors())


if __name__ == "__main__":
    main()
