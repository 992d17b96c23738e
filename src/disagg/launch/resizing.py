"""Both ends of `disagg resize`. The command finds the launcher by asking the coordinator."""

import contextlib
import queue
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor

import grpc

from disagg.config.schema import ROLES, Config, Role
from disagg.config.values import any_port, host_of, join_address, split_address
from disagg.errors import ConfigError, DisaggError, UnavailableError
from disagg.net import rpc
from disagg.net.status import fetch_status
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import coordinator_pb2_grpc as service

Sizes = Mapping[Role, int]
_HANG_UP_POLL_SECONDS = 0.2


def workers_to_add(role: Role, count: int, names: Container[str]) -> list[str]:
    """New workers take the lowest free numbers, and with them those devices and ports."""
    added: list[str] = []
    index = 0
    while len(added) < count:
        name = f"{role}-{index}"
        if name not in names:
            added.append(name)
        index += 1
    return added


def workers_to_remove(role: Role, size: int, names: Iterable[str], ready: Container[str]) -> list[str]:
    """Workers that are not ready leave first, and then those with the highest numbers."""
    pool = [name for name in names if name.startswith(f"{role}-")]
    pool.sort(key=lambda name: (name not in ready, int(name.removeprefix(f"{role}-"))))
    return pool[size:]


class Resizer(service.LauncherServicer):
    """The launcher's end. Requests wait their turn, and are carried out on the thread that calls `serve`."""

    def __init__(self, config: Config) -> None:
        network = rpc.Network.of(config)
        self._requests: queue.SimpleQueue[tuple[Sizes, Future[Sizes]]] = queue.SimpleQueue()
        self._server = network.server(ThreadPoolExecutor(4, "disagg-resize"))
        service.add_LauncherServicer_to_server(self, self._server)
        self.address = network.listen(self._server, any_port(config.coordinator.address), "coordinator.address")
        self._server.start()

    def Resize(self, request: pb.Sizes, context: grpc.ServicerContext) -> pb.Sizes:
        wanted = {role: getattr(request, role) for role in ROLES if request.HasField(role)}
        result: Future[Sizes] = Future()
        self._requests.put((wanted, result))
        while context.is_active():
            try:
                sizes = result.result(_HANG_UP_POLL_SECONDS)
            except TimeoutError:
                continue
            except ConfigError as error:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except DisaggError as error:
                context.abort(grpc.StatusCode.ABORTED, str(error))
            return pb.Sizes(prefill=sizes["prefill"], decode=sizes["decode"])
        result.cancel()
        return pb.Sizes()

    def serve(self, resize: Callable[[Sizes, Callable[[], bool]], Sizes]) -> None:
        """Carry out the next request, if there is one. `resize` also gets a way to tell that the caller has hung up."""
        if self._requests.empty():
            return
        sizes, result = self._requests.get()
        if result.cancelled():
            return
        with contextlib.suppress(InvalidStateError):  # the caller hung up meanwhile
            try:
                result.set_result(resize(sizes, result.cancelled))
            except DisaggError as error:
                result.set_exception(error)

    def close(self) -> None:
        self._server.stop(None).wait()


def find_launcher(config: Config) -> str:
    """Its address. It runs on the coordinator's machine, so only the port differs."""
    launcher = fetch_status(config).launcher
    if not launcher:
        raise ConfigError("`disagg up` did not start this cluster. To resize it, start workers, or send them SIGTERM.")
    _, port = split_address(launcher)
    return join_address(host_of(config.coordinator.address), port)


def request_resize(config: Config, launcher: str, prefill: int | None, decode: int | None) -> Sizes:
    """Returns both pools' sizes once the resize is done. None leaves a pool as it is."""
    try:
        with contextlib.closing(rpc.Network.of(config).channel(launcher)) as channel:
            reply = service.LauncherStub(channel).Resize(pb.Sizes(prefill=prefill, decode=decode))
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
            raise ConfigError(error.details()) from None
        raise UnavailableError(error.details()) from None
    return {"prefill": reply.prefill, "decode": reply.decode}
