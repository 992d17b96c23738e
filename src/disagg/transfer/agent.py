"""The object through which one rank of an engine sends and receives handoffs."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from typing import Self

from disagg.config.schema import TransferConfig
from disagg.config.values import split_address
from disagg.contract.slices import Slice, Ticket
from disagg.errors import ConfigError, PeerLostError
from disagg.transfer.control import Control
from disagg.transfer.offers import Offers
from disagg.transfer.peers import Peers
from disagg.transfer.pool import Pool
from disagg.transfer.receive import Claims, Receive
from disagg.transfer.send import Pin, Send


class Agent:
    """Moves handoffs to and from `pool`. It is thread-safe, and neither `send` nor `receive` waits for the peer.

    It listens on `address`; give destinations `agent.address`, which has the port that was chosen. On a loopback
    address UCX keeps to loopback too. Both sides validate every handoff, and a source asks `control` as well.
    """

    def __init__(
        self,
        pool: Pool,
        config: TransferConfig | None = None,
        *,
        address: str = "127.0.0.1:0",
        control: Control | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._memory, self._config, self._clock = pool._memory, config or TransferConfig(), clock
        self._lock = threading.RLock()  # guards every handoff and link of this agent
        self._closed = threading.Event()
        self._offers = Offers(self._lock, control, clock)
        self._receives: set[Receive] = set()
        self._claims = Claims(pool.layout)
        self._peers = Peers(self._memory, self._config, address, self._lock, self._offers.accept)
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

    def send(self, ticket: Ticket, piece: Slice, *, computed: int | None = None, pin: Pin | None = None) -> Send:
        """Offer `piece` to the destination that presents `ticket`, now or within `queue_timeout`.

        To send while prefill goes on, give the tokens `computed` so far and call `advance` after each chunk.
        What has been computed must stay unchanged until the send is done. Without a `pin`, the caller vouches for that.
        """
        with self._lock:
            self._check_call(ticket)
            return self._offers.offer(ticket, piece, ticket.cut if computed is None else computed, pin)

    def receive(self, ticket: Ticket, piece: Slice, source: str | Sequence[str]) -> Receive:
        """Fill the blocks of `piece` from the agent at `source`, or from one for each of its ranks, in rank order."""
        sources = [source] if isinstance(source, str) else list(source)
        try:
            for address in sources or [""]:
                split_address(address)
        except ValueError as error:
            raise ConfigError(f"source: {error}") from None
        with self._lock:
            self._check_call(ticket)
            receive = Receive(ticket, piece, self._memory, self._lock, self._clock)
            self._receives.add(receive)
            receive.add_done_callback(self._receives.remove)
            receive._start(self._claims, sources, self._peers.dial)
            return receive

    def close(self) -> None:
        """End every handoff. When this returns, nothing touches the pool."""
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

    def _check_call(self, ticket: Ticket) -> None:
        if self._closed.is_set():
            raise PeerLostError(f"the agent at {self.address} is closed")
        if not (isinstance(ticket.handoff_id, str) and 0 <= ticket.attempt < 2**31 and abs(ticket.cut) < 2**31):
            raise ConfigError(f"{ticket} needs a string id, and an attempt and a cut from 0 to 2**31 - 1")

    def _keep_time(self) -> None:
        while not self._closed.wait(min(0.5, self._config.queue_timeout / 4)):
            with self._lock:
                self._offers.expire(self._config.queue_timeout)
                self._peers.forget_closed()
