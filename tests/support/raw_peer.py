"""A UCX peer that follows no protocol: it sends whatever bytes it is given, and answers nothing."""

import struct
import time

from disagg.transport import library
from disagg.transport.fabric import UCX_SETTINGS

CONTROL_TAG, HEADER = 2**63, struct.Struct("<4Q")


class RawPeer:
    def __init__(self):
        self.loop = library.loop("ucxx")
        self._context = self.loop.create_context(UCX_SETTINGS | {"TLS": "posix,sysv"})
        self.renew()

    def renew(self):
        self._requests, self._endpoint, self._worker = [], None, self.loop.api.UCXWorker(self._context)
        self.address = bytes(self._worker.address)

    def connect(self, address):
        peer = self.loop.api.UCXAddress.create_from_buffer(address)
        self._endpoint = self._worker.create_endpoint_from_worker_address(peer, endpoint_error_handling=True)

    def send(self, data, tag=CONTROL_TAG):
        self._requests.append((self._endpoint.tag_send(self.loop.Array(data), self.loop.api.UCXXTag(tag)), data))
        self._worker.progress_once()

    def frame(self, link, kind, stream=0, value=0, note=b""):
        self.send(HEADER.pack(link, kind, stream, value) + note)

    def progress_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the condition never held"
            if not self._worker.progress_once():
                time.sleep(0.0002)
