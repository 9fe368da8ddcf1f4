"""Wires with a delay and a rate, between pairs of TUN devices. Not every kernel has netem.

Run as: wires.py DELAY_S BITS_A_SECOND A:B [A:B ...]
"""

import contextlib
import fcntl
import heapq
import itertools
import os
import select
import struct
import sys
import time

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_QUEUE_S = 0.25  # a home router's buffer: what would wait longer is dropped


def _open(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
    return device


def main() -> None:
    delay_s, rate, other = float(sys.argv[1]), float(sys.argv[2]) / 8, {}
    for pair in sys.argv[3:]:
        one, two = map(_open, pair.split(":"))
        other |= {one: two, two: one}
    print("ready", flush=True)
    free_at, flying, numbers = dict.fromkeys(other, 0.0), [], itertools.count()
    while True:
        readable = select.select([0, *other], [], [], max(0, flying[0][0] - time.monotonic()) if flying else None)[0]
        if 0 in readable:  # the parent has gone
            return
        now = time.monotonic()
        for device in readable:
            with contextlib.suppress(OSError):
                while packet := os.read(device, 2048):
                    if free_at[device] - now < _QUEUE_S:
                        free_at[device] = max(free_at[device], now) + len(packet) / rate
                        heapq.heappush(flying, (free_at[device] + delay_s, next(numbers), other[device], packet))
        while flying and flying[0][0] <= now:
            _, _, device, packet = heapq.heappop(flying)
            with contextlib.suppress(OSError):  # the device is down
                os.write(device, packet)


if __name__ == "__main__":
    main()
