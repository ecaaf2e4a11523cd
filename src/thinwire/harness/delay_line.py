"""Cables with latency, for kernels that lack netem. Run as a script, in the switch's namespace.

Cable `n` joins the interfaces `end<n>` and `port<n>`. It delays what goes towards the switch, so a
frame between two machines is delayed once. The cables last until standard input is closed.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

_TUNSETIFF, _TAP_WITHOUT_HEADERS = 0x400454CA, 0x1002
_LONGEST_FRAME = 1 << 16


def _interface(name: str) -> int:
    file = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(file, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADERS))
    return file


def _carry(count: int, seconds: float) -> None:
    ports = {_interface(f"end{n}"): _interface(f"port{n}") for n in range(1, count + 1)}
    ends = {port: end for end, port in ports.items()}
    print("ready", flush=True)
    delayed: deque[tuple[float, int, bytes]] = deque()
    while True:
        pause = max(delayed[0][0] - time.monotonic(), 0) if delayed else None
        readable = select.select([0, *ports, *ends], [], [], pause)[0]
        if 0 in readable:
            return
        for source in readable:
            with suppress(OSError):  # there are no more frames, or an interface is down
                while frame := os.read(source, _LONGEST_FRAME):
                    if source in ports:
                        delayed.append((time.monotonic() + seconds, ports[source], frame))
                    else:
                        os.write(ends[source], frame)
        while delayed and delayed[0][0] <= time.monotonic():
            with suppress(OSError):
                os.write(*delayed.popleft()[1:])


if __name__ == "__main__":
    _carry(int(sys.argv[1]), float(sys.argv[2]))
