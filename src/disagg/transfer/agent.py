"""The object through which one rank of an engine sends and receives handoffs."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Self

from disagg.config.schema import SecurityConfig, TransferConfig
from disagg.config.values import split_address
from disagg.contract.slices import Slice, Ticket
from disagg.errors import ConfigError, HandoffCancelledError, PeerLostError
from disagg.net import rpc, wire
from disagg.transfer.control import Control
from disagg.transfer.link import Link
from disagg.transfer.offers import Offers
from disagg.transfer.peers import Peers
from disagg.transfer.pool import Pool
from disagg.transfer.receive import ClaimedBlocks, Receive
from disagg.transfer.send import Pin, Send
from disagg.v1.transfer_pb2 import Open


class Agent:
    """Moves handoffs to and from `pool`. It is thread-safe, and neither `send` nor `receive` waits for the peer.

    It listens on `address`; give destinations `agent.address`, which has the port that was chosen. On a loopback
    address UCX keeps to loopback too, unless given a `nic`. `advertise` is the host, with or without a port, at which
    others reach it if that differs. Both sides validate every handoff, and a source asks `control` as well.
    `security` says who may connect; both sides need the same. Listening beyond loopback, through `address` or `nic`,
    raises ConfigError unless it has a token, mutual TLS or `allow_unauthenticated`.

    With a pool on a GPU, `send`, `Send.advance` and `receive` take effect after the work that is queued on the calling
    thread's current stream. Once a handoff is done, its blocks may be used on any stream.

    It belongs to the process that made it. A forked child cannot use it, and closing it there does nothing.
    """

    def __init__(
        self,
        pool: Pool,
        config: TransferConfig | None = None,
        *,
        address: str = "127.0.0.1:0",
        advertise: str | None = None,
        nic: str | None = None,
        control: Control | None = None,
        security: SecurityConfig | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._memory, self._config, self._clock = pool._memory, config or TransferConfig(), clock
        self._lock = threading.RLock()  # guards every handoff and link of this agent
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._offers = Offers(self._lock, control, clock, _on_a_thread)
        self._receives: set[Receive] = set()
        self._claims = ClaimedBlocks(pool.layout)
        network = rpc.Network(security or SecurityConfig(), self._config.stall_timeout)
        self._peers = Peers(pool, self._config, network, address, advertise, nic, self._lock, self._offers.accept)
        self._timer = threading.Thread(target=self._keep_time, name="disagg-timer", daemon=True)
        self._timer.start()
        atexit.register(self.close)  # the data loop must stop before the tensors go

    @property
    def address(self) -> str:
        return self._peers.address

    @property
    def transports(self) -> list[str]:
        """The paths that the live links take."""
        return self._peers.paths

    @property
    def stale_messages(self) -> int:
        """How many messages were dropped for naming a handoff or a link that is over."""
        return self._offers.stale + self._peers.stale_frames

    def expect(self, ticket: Ticket) -> Send:
        """Begin a send that has no blocks yet, so as to take none until its `requested` says that the destination has.

        `send` with the same ticket then gives it its slice. Until it is requested it has no timeout, so cancel it if
        the request goes away. From then on, `send` must come within `queue_timeout`, unless it is renewed.
        """
        with self._call(ticket):
            return self._offers.expect(ticket)

    def send(self, ticket: Ticket, kv_slice: Slice, *, computed: int | None = None, pin: Pin | None = None) -> Send:
        """Offer `kv_slice` to the destination that presents `ticket`, now or within `queue_timeout`.

        To send while prefill goes on, give the tokens `computed` so far and call `advance` after each chunk.
        What has been computed must stay unchanged until the send is done. Without a `pin`, the caller vouches for that.
        """
        with self._call(ticket):
            return self._offers.offer(
                ticket, kv_slice, ticket.cut if computed is None else computed, pin, self._peers.record_event
            )

    def receive(self, ticket: Ticket, kv_slice: Slice, source: str | Sequence[str]) -> Receive:
        """Fill the blocks of `kv_slice` from the agent at `source`, or from each of its ranks' agents, in order."""
        sources = _addresses(source)
        with self._call(ticket):
            receive = Receive(ticket, kv_slice, self._memory, self._lock, self._clock, self._peers.record_event())
            self._receives.add(receive)
            receive.add_done_callback(self._receives.remove)
            receive._start(self._claims, sources, self._peers.dial)
            return receive

    def renew(self, ticket: Ticket, source: str | Sequence[str]) -> None:
        """Tell a source that the handoff will be asked for later, which restarts its `queue_timeout`. Best effort."""
        self._notify(ticket, source, Open(renew=True))

    def decline(self, ticket: Ticket, source: str | Sequence[str], reason: str = "") -> None:
        """Tell a source that the handoff will never be asked for, so that it can free its blocks. Best effort."""
        message = f"handoff {ticket.handoff_id} was declined" + (f": {reason}" if reason else "")
        error = HandoffCancelledError(message, reason)
        self._notify(ticket, source, Open(failure=wire.encode_failure(error)))

    def close(self) -> None:
        """End every handoff. When this returns, nothing touches the pool, and the agent no longer keeps it alive."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closed.set()
            for handoff in [*self._offers.live.values(), *self._receives]:
                handoff._fail(PeerLostError(f"the agent at {self.address} was closed"))
        self._peers.close()
        self._timer.join()
        atexit.unregister(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _notify(self, ticket: Ticket, source: str | Sequence[str], note: Open) -> None:
        def send(link: Future[Link]) -> None:
            if not link.exception():
                link.result().notify(note)

        with self._call(ticket):
            note.ticket.CopyFrom(wire.encode_ticket(ticket))
            for address in _addresses(source):
                self._peers.dial(address).add_done_callback(send)

    @contextlib.contextmanager
    def _call(self, ticket: Ticket) -> Iterator[None]:
        """Check a user's call, and hold the lock for it."""
        if os.getpid() != self._pid:  # first, since the lock may have been held at the fork
            raise ConfigError(f"the agent at {self.address} belongs to process {self._pid}. Make one after forking.")
        if not (isinstance(ticket.handoff_id, str) and 0 <= ticket.attempt < 2**31 and abs(ticket.cut) < 2**31):
            raise ConfigError(f"{ticket} needs a string id, and an attempt and a cut from 0 to 2**31 - 1")
        with self._lock:
            if self._closed.is_set():
                raise PeerLostError(f"the agent at {self.address} is closed")
            self._peers.spare_descriptor.tend()
            yield

    def _keep_time(self) -> None:
        while not self._closed.wait(min(0.5, self._config.queue_timeout / 4)):
            with self._lock:
                if not self._closed.is_set():
                    self._offers.expire(self._config.queue_timeout)
                    self._peers.tend()


def _on_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="disagg-validate", daemon=True).start()


def _addresses(source: str | Sequence[str]) -> list[str]:
    sources = [source] if isinstance(source, str) else list(source)
    try:
        for address in sources or [""]:
            split_address(address)
    except ValueError as error:
        raise ConfigError(f"source: {error}") from None
    return sources
