"""What the hook adds to a step of GPT-2, the link aside.

One real rank has peers that are not there: DDP's all-reduce does nothing, and each of the hook's
messages is copied back as the peer's. So the hook does all its work, and plain DDP none.
"""

import itertools
import statistics
import time
from collections import Counter
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

import thinwire as tw
from benchmarks.gpu.gpt2 import CONTEXT, GPT2, TOKENS
from benchmarks.gpu.timing import setting
from benchmarks.timing import print_table
from thinwire.collectives import torch_transport
from thinwire.pytorch import report

BATCH = 16
# The default has settled after SETTLING steps, and then looks at its noise once in about STEPS.
WARM_UP, SETTLING, STEPS, ROUNDS = 5, 240, 32, 3
# Each hook's machines and codec.
HOOKS = {
    "default, 2 machines": (2, None),
    "default, 8 machines": (8, None),
    "LowRank(16)": (2, tw.LowRank(16)),
    "OneBit with feedback": (2, tw.ErrorFeedback(tw.OneBit())),
    "TopK(0.01) with feedback": (2, tw.ErrorFeedback(tw.TopK(0.01))),
    # Near what it would choose on 100 Mbit/s. A mirror has no timings to choose from.
    "Trickle, 2 machines": (2, tw.Trickle(bits=0.08, every=2)),
}


class Mirror(torch_transport.StagedTransport):
    def gather_on_device(self, message):
        return bytearray(message) * self.size

    def start(self, sends, receives):
        return lambda: None

    def start_aside(self, sends, receives):
        for peer, message in receives.items():
            message[...] = sends[peer]
        return lambda: None

    def launch(self, peers, call, arriving, leaving, *options):
        """Uneven replies are left as they lie: their buffer has just held payloads like them."""
        if not (options and options[0]):
            if len(arriving) % (8 * self.size) == len(leaving) % 8 == 0:  # bytes copy slowly
                arriving, leaving = arriving.view(torch.int64), leaving.view(torch.int64)
            rows = arriving.view(self.size, -1)[leaving.data_ptr() == arriving.data_ptr() :]
            rows.copy_(leaving[: rows.shape[1]])
        return torch_transport.Queued(self, peers, [], None)


def send_with_copies(self, numbers, send=report.Report.send):
    """A report travels as usual, but the mirror garbles it, so this rank's own is read."""
    self._arrived = lambda _: None
    send(self, numbers)
    self._unread = report._start_download(numbers.bfloat16())


def stepper(machines=None, codec=None):
    """A function that trains for one step. The peers' gradients are noise, so the rate is 0."""
    with torch.device("cuda"):
        module, texts = GPT2(), torch.randint(TOKENS, (101, BATCH, CONTEXT + 1))
    batches = itertools.cycle(texts)
    model = DistributedDataParallel(module, init_sync=False)
    optimizer = torch.optim.AdamW(model.parameters(), 0, fused=True)
    if machines:
        mirror = Mirror(dist.new_group(range(machines)), None, texts.device.type)
        with mock.patch.object(torch_transport, "open_transport", return_value=mirror):
            hook = tw.register(model, codec, scaler=False)
    else:
        model.register_comm_hook(None, noop_hook)

    def step():
        text = next(batches)
        optimizer.zero_grad()
        model(text[:, :-1], text[:, 1:]).backward()
        optimizer.step()

    if machines and codec is None:
        seconds(step, SETTLING)
        codecs = Counter(each["codec"] for each in hook.stats()["tensors"].values())
        print(f"Tensors under the default on {machines} machines: {dict(codecs)}")
    return step


def seconds(step, count):
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


@mock.patch.object(report.Report, "send", send_with_copies)
def main():
    print(setting())
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    steps = {"plain DDP": stepper()} | {name: stepper(*hook) for name, hook in HOOKS.items()}
    for step in steps.values():
        seconds(step, WARM_UP)
    runs = [{name: seconds(step, STEPS) for name, step in steps.items()} for _ in range(ROUNDS)]
    times = {name: 1e3 * statistics.median(run[name] for run in runs) for name in steps}
    plain = times["plain DDP"]
    print_table(
        f"GPT-2, {BATCH * CONTEXT:,} tokens a step",
        ("Hook", "Step, ms", "Added, ms", "Added, %"),
        ((name, ms, ms - plain, 100 * (ms / plain - 1)) for name, ms in times.items()),
    )


if __name__ == "__main__":
    main()
