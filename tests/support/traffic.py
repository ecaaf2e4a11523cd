"""Counting what ranks hand to their transport."""

import collections
import contextlib
import itertools
from types import SimpleNamespace
from unittest import mock

import thinwire as tw


def bytes_sent(fn, ranks):
    """Run `fn(group)`; by rank, the `totals` of bytes sent, the `rounds` and the `messages`."""
    messages, rounds = [[] for _ in range(ranks)], [0] * ranks

    def run(group):
        start = group.transport.start

        def record(sends, receives):
            messages[group.rank] += sends.values()
            rounds[group.rank] += 1
            return start(sends, receives)

        group.transport.start = record
        fn(group)

    tw.run_local(run, ranks)
    totals = [sum(message.nbytes for message in sent) for sent in messages]
    return SimpleNamespace(totals=totals, rounds=rounds, messages=messages)


@contextlib.contextmanager
def counted_round_trips():
    """Gives this rank's time on a gloo link whose only cost is half a round trip for each message.

    A message takes another half unless a receive stood ready for it. Senders leave the times at
    which they sent in the job's store.
    """
    import torch.distributed as dist

    from thinwire.collectives.host_transport import HostTransport

    store, start = dist.distributed_c10d._get_default_store(), HostTransport.start_shortened
    numbers, now = collections.defaultdict(itertools.count), 0.0

    def timed(self, sends, receives, lengths):
        def keys(pairs):
            return [f"{self._tag} {pair} {next(numbers[self._tag, pair])}" for pair in pairs]

        for key in keys((self.rank, peer) for peer, each in sends.items() if each.size):
            store.set(key, str(now))
        senders = [peer for peer, each in receives.items() if each.size]
        expected = zip(senders, keys((peer, self.rank) for peer in senders), strict=True)
        wait, posted = start(self, sends, receives, lengths), now

        def timed_wait():
            nonlocal now
            wait()
            for peer, key in expected:
                asked = 0 if self._stands_ready(peer, receives[peer].size) else posted + 0.5
                now = max(now, max(float(store.get(key)), asked) + 0.5)

        return timed_wait

    with mock.patch.object(HostTransport, "start_shortened", timed):
        yield lambda: now
