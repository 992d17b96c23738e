"""Makes and keeps an agent's links. UCX addresses and layouts are swapped in one gRPC call."""

import contextlib
import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import grpc

from disagg.config.schema import TransferConfig
from disagg.errors import DisaggError, PeerLostError, ResourceExhaustedError, SettingError
from disagg.net import rpc, versions, wire
from disagg.net.addresses import is_loopback
from disagg.transfer import processes
from disagg.transfer.link import Link, Stream, StreamOwner
from disagg.transfer.pool import Pool
from disagg.transport import shortages
from disagg.transport.channel import Channel, CudaEvent
from disagg.transport.fabric import Fabric
from disagg.transport.segments import Mapping, Segment
from disagg.v1 import transfer_pb2 as pb
from disagg.v1 import transfer_pb2_grpc as service

log = logging.getLogger(__name__)
MAX_DIALS = 128  # at once; each takes a thread and a UCX worker, and a client may have chosen the address


class Peers(service.TransferServicer):
    def __init__(
        self,
        pool: Pool,
        config: TransferConfig,
        network: rpc.Network,
        address: str,
        advertise: str | None,
        nic: str | None,
        lock: threading.RLock,
        accept: Callable[[Stream, bytes], StreamOwner | None],
    ) -> None:
        self._memory = pool._memory
        self._config = config
        self._lock = lock
        self._accept = accept
        self._network = network
        self._links: list[Link] = []
        self._dialled: dict[str, Future[Link]] = {}
        self._closed = False
        self._stale_before = 0  # on links that have closed

        try:
            shortages.BUDGET.check()
        except ResourceExhaustedError as error:
            raise SettingError("address", f"cannot listen on {address}, as {error}") from None
        self._pid_namespace = processes.pid_namespace()
        network.check_address(address, "address")  # before UCX opens ports of its own
        loopback = is_loopback(address)
        if _was_forked_with_links() and (config.path in ("tcp", "rdma") or nic or not loopback):
            raise SettingError(
                "address",
                "UCX cannot use a network in a process that was forked while an agent had links. "
                "Start it with spawn or forkserver, or fork before the first handoff.",
            )
        self._fabric = Fabric(
            config,
            loopback=loopback,
            device=self._memory.device,
            nic=nic,
            may_leave_loopback=network.may_leave_loopback,
        )
        self._greeters = ThreadPoolExecutor(MAX_DIALS + 4, "disagg-greet")  # each probe holds one
        self._server = network.server(self._greeters)
        service.add_TransferServicer_to_server(self, self._server)
        self.address = network.listen(self._server, address, "address", advertise)
        self._server.start()
        self.spare_descriptor = shortages.SpareDescriptor()
        self._pool: Pool | None = pool  # until this is closed
        processes.never_destroy_in_children(self)

    @property
    def paths(self) -> list[str]:
        with self._lock:
            return sorted({link.path.result() for link in self._links if link.path.done() and not link.error})

    @property
    def stale_frames(self) -> int:
        with self._lock:
            return self._stale_before + sum(link.channel.stale_frames for link in self._links)

    @property
    def has_links(self) -> bool:
        return bool(self._links or self._dialled)

    def dial(self, address: str) -> Future[Link]:
        """The link to the source at `address`, which is made if there is no live one."""
        with self._lock:
            self.forget_closed()
            if address not in self._dialled:
                if sum(not future.done() for future in self._dialled.values()) >= MAX_DIALS:
                    (refused := Future[Link]()).set_exception(PeerLostError(f"{MAX_DIALS} sources have yet to answer"))
                    return refused
                self._dialled[address] = future = Future[Link]()
                threading.Thread(target=self._dial, args=(address, future), name="disagg-dial", daemon=True).start()
            return self._dialled[address]

    def tend(self) -> None:
        """Call this every so often, until `close`."""
        with self._lock:
            self.forget_closed()
            for link in self._links:
                link.close_if_peer_has_ended()
            self.spare_descriptor.tend()

    def forget_closed(self) -> None:
        with self._lock:
            self._stale_before += sum(link.channel.stale_frames for link in self._links if link.error)
            self._links = [link for link in self._links if not link.error]
            for address, future in list(self._dialled.items()):
                if future.done() and (future.exception() or future.result().error):
                    del self._dialled[address]

    def close(self) -> None:
        self._server.stop(None).wait()
        self._greeters.shutdown(wait=False)  # a probe may be waiting for a silent source
        with self._lock:
            self._closed = True
            self._pool = None
            self.spare_descriptor.close()
            links = list(self._links)
        for link in links:
            link.channel.close()
        for link in links:
            link.channel.join()
        self._fabric.close()
        self.forget_closed()

    def record_event(self) -> CudaEvent | None:
        """Where the calling thread's work on the pool's device has got to."""
        return self._fabric.stager.kernels.record_event() if self._fabric.stager else None

    def Connect(self, request: pb.Hello, context: grpc.ServicerContext) -> pb.HelloReply:
        try:
            channel, hello = self._greeting(request.link)
            with _closed_on_error(channel):
                if self._config.map_pools and not hello.staged:
                    hello.segments.extend(pb.Segment(**vars(segment)) for segment in self._memory.segments)
                self._add(channel, (hello, request), self._accept)
        except ResourceExhaustedError as error:
            log.warning("a destination was refused: %s", error)
            refusal = ResourceExhaustedError(f"the source at {self.address} cannot take a link: {error}")
            return pb.HelloReply(failure=wire.encode_failure(refusal))
        except DisaggError as error:
            return pb.HelloReply(failure=wire.encode_failure(error))
        return pb.HelloReply(hello=hello)

    def Probe(self, request: pb.ProbeRequest, context: grpc.ServicerContext) -> pb.ProbeReply:
        try:
            first = self.dial(next(iter(request.sources), "")).result()
            for link in [self.dial(request.sources[rank]) for rank in first.writers(len(request.sources))]:
                link.result()
        except DisaggError as error:
            return pb.ProbeReply(failure=wire.encode_failure(error))
        return pb.ProbeReply()

    def _dial(self, address: str, future: Future[Link]) -> None:
        try:
            link = self._link_to(address)
        except grpc.RpcError as error:
            future.set_exception(_dial_error(address, error))
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(link)

    def _link_to(self, address: str) -> Link:
        channel, hello = self._greeting(secrets.randbits(64))
        with _closed_on_error(channel):
            with contextlib.closing(self._network.channel(address)) as connection:
                reply = service.TransferStub(connection).Connect(hello, timeout=self._config.stall_timeout)
            if reply.HasField("failure"):
                raise wire.decode_failure(reply.failure)
            link = self._add(channel, (hello, reply.hello), None)
            path = link.path.result()
            if self._config.path not in ("auto", path):
                raise PeerLostError(f"UCX would reach {address} over {path}, but the path must be {self._config.path}")
            if path == "shm" and self._config.map_pools and reply.hello.segments and not hello.staged:
                _map_pool(address, channel, reply.hello)
        return link

    def _greeting(self, link: int) -> tuple[Channel, pb.Hello]:
        channel = self._fabric.channel()
        memory, config = self._memory, self._config
        return channel, pb.Hello(
            link=link,
            ucx_address=channel.address,
            layout=wire.encode_layout(memory.layout),
            rank=memory.rank,
            checksum=config.checksum,
            stall_timeout=config.stall_timeout,
            message_size=config.message_size // 8 * 8,  # the checksum works on whole words
            in_flight=config.in_flight,
            staged=bool(channel.staging),
            on_gpu=memory.device != "cpu",
            pid=os.getpid(),
            pid_namespace=self._pid_namespace,
            orders=[pb.AxisOrder(group=group, tensor=name, axes=axes) for (group, name), axes in memory.orders.items()],
        )

    def _add(
        self,
        channel: Channel,
        greetings: tuple[pb.Hello, pb.Hello],
        accept: Callable[[Stream, bytes], StreamOwner | None] | None,
    ) -> Link:
        link = Link(self._memory, channel, greetings, self._lock, accept, self._pool)
        with self._lock:
            self._links.append(link)
            if self._closed:
                channel.close(force=True)
        return link


def _dial_error(address: str, error: grpc.RpcError) -> DisaggError:
    source = f"the source at {address}"
    version = versions.server_version(error)
    if version:
        return versions.mismatch_violation(source, version)
    return PeerLostError(f"{source} did not answer: {rpc.describe(error)}")


def _was_forked_with_links() -> bool:
    """Then UCX counts on the thread that accepts its connections, which only the parent has."""
    return any(isinstance(owner, Peers) and owner.has_links for owner in processes.inherited)


@contextlib.contextmanager
def _closed_on_error(channel: Channel) -> Iterator[None]:
    try:
        yield
    except BaseException:
        channel.close()
        raise


def _map_pool(address: str, channel: Channel, source: pb.Hello) -> None:
    try:
        channel.pull_from(Mapping(Segment(s.pid, s.descriptor, s.name, s.address, s.size) for s in source.segments))
    except OSError as error:
        log.warning("the pool at %s cannot be mapped, so its bytes will be copied twice: %s", address, error)
