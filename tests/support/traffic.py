"""Counting what threaded ranks hand to their transport."""

from types import SimpleNamespace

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
