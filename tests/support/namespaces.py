"""Two network namespaces, joined by a cable that runs through this process and so can lose packets."""

import ctypes
import fcntl
import os
import random
import select
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

HOSTS = {"front": "10.77.0.1", "back": "10.77.0.2"}
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


class Cable:
    """Neither namespace has any other way out. `cut_after` is how many more bytes may come from the back."""

    def __init__(self):
        self.loss, self.cut_after, self.dropped = 0.0, float("inf"), 0
        self._names = {side: f"disagg-{os.getpid()}-{side}" for side in HOSTS}
        self._threads, self._taps, self._closed = {}, {}, threading.Event()

    def __enter__(self):
        for side, name in self._names.items():
            subprocess.run(["ip", "netns", "add", name], check=True)
            self._threads[side] = ThreadPoolExecutor(1, initializer=_enter, initargs=(name,))
            self._taps[side] = self.within(side, _open_tap)
            for command in (f"address add {HOSTS[side]}/24 dev cable", "link set cable up", "link set lo up"):
                subprocess.run(["ip", "-n", name, *command.split()], check=True)
        self._relay = threading.Thread(target=self._carry, daemon=True)
        self._relay.start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._relay.join()
        for side, name in self._names.items():
            self._threads[side].shutdown()
            os.close(self._taps[side])
            subprocess.run(["ip", "netns", "delete", name], check=True)

    def prefix(self, side):
        return ["ip", "netns", "exec", self._names[side]]

    def within(self, side, work):
        return self._threads[side].submit(work).result()

    def _carry(self):
        rng, (front, back) = random.Random(0), self._taps.values()
        while not self._closed.is_set():
            for tap in select.select([front, back], [], [], 0.1)[0]:
                packet = os.read(tap, 65536)
                self.cut_after -= len(packet) * (tap == back)
                if self.cut_after < 0 or rng.random() < self.loss:
                    self.dropped += 1
                else:
                    os.write(front if tap == back else back, packet)


def _enter(name):
    with open(f"/run/netns/{name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def _open_tap():
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", b"cable", _TAP_WITHOUT_HEADER))
    return tap
