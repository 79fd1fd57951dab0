"""Delays a host's link, on kernels that have no netem too. The link is two tap devices, between which this relays.

python scripts/delay.py SECONDS TAP OTHER_TAP

Frames that enter the first are late by SECONDS. It prints a line once the devices exist.
"""

import collections
import fcntl
import os
import select
import struct
import sys
import time

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002
_FRAME_BYTES = 1 << 16


def _tap(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH", name.encode(), _TAP_WITHOUT_HEADER))
    return descriptor


def _pass_on(descriptor: int, frame: bytes) -> None:
    try:
        os.write(descriptor, frame)
    except OSError:  # The device is not up yet.
        return


def main(seconds: float, near: int, far: int) -> None:
    """Relay until killed."""
    print(flush=True)
    late: collections.deque[tuple[float, bytes]] = collections.deque()
    while True:
        ready, _, _ = select.select([near, far], [], [], max(late[0][0] - time.monotonic(), 0) if late else None)
        if near in ready:
            late.append((time.monotonic() + seconds, os.read(near, _FRAME_BYTES)))
        if far in ready:
            _pass_on(near, os.read(far, _FRAME_BYTES))
        while late and late[0][0] <= time.monotonic():
            _pass_on(far, late.popleft()[1])


if __name__ == "__main__":
    main(float(sys.argv[1]), _tap(sys.argv[2]), _tap(sys.argv[3]))
