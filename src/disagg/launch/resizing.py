"""Both ends of `disagg resize`. The command finds the launcher by asking the coordinator."""

import contextlib
import itertools
import queue
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor

import grpc

from disagg.cli.output import console, print_json
from disagg.config.schema import ROLES, Config, Role
from disagg.config.values import any_port, host_of, join_address, split_address
from disagg.errors import ConfigError, DisaggError, UnavailableError
from disagg.net import rpc
from disagg.net.status import fetch_status
from disagg.v1 import coordinator_pb2 as pb
from disagg.v1 import coordinator_pb2_grpc as service

Sizes = Mapping[Role, int]


def workers_to_add(role: Role, count: int, names: Container[str]) -> list[str]:
    """New workers take the lowest free numbers, and with them those devices and ports."""
    return list(itertools.islice((name for n in itertools.count() if (name := f"{role}-{n}") not in names), count))


def workers_to_remove(role: Role, size: int, names: Iterable[str], ready: Container[str]) -> list[str]:
    """Workers that are not ready leave first, and then those with the highest numbers."""
    pool = (name for name in names if name.startswith(f"{role}-"))
    return sorted(pool, key=lambda name: (name not in ready, int(name.partition("-")[2])))[size:]


class Resizer(service.LauncherServicer):
    """Requests wait their turn, and are carried out on the thread that calls `serve`."""

    def __init__(self, config: Config) -> None:
        self._requests: queue.SimpleQueue[tuple[Sizes, Future[Sizes]]] = queue.SimpleQueue()
        self._server = (network := rpc.Network.of(config)).server(ThreadPoolExecutor(4, "disagg-resize"))
        service.add_LauncherServicer_to_server(self, self._server)
        self.address = network.listen(self._server, any_port(config.coordinator.address), "coordinator.address")
        self._server.start()

    def Resize(self, request: pb.Sizes, context: grpc.ServicerContext) -> pb.Sizes:
        self._requests.put(
            ({role: getattr(request, role) for role in ROLES if request.HasField(role)}, done := Future[Sizes]())
        )
        while context.is_active():
            with contextlib.suppress(TimeoutError):
                if (error := done.exception(0.2)) is None:
                    return pb.Sizes(prefill=done.result()["prefill"], decode=done.result()["decode"])
                is_input = isinstance(error, ConfigError)
                context.abort(grpc.StatusCode.INVALID_ARGUMENT if is_input else grpc.StatusCode.ABORTED, str(error))
        done.cancel()
        return pb.Sizes()

    def serve(self, resize: Callable[[Sizes, Callable[[], bool]], Sizes]) -> None:
        """`resize` is also given a way to tell that the caller has hung up."""
        if self._requests.empty():
            return
        sizes, done = self._requests.get()
        with contextlib.suppress(InvalidStateError):
            try:
                if not done.cancelled():
                    done.set_result(resize(sizes, done.cancelled))
            except DisaggError as error:
                done.set_exception(error)

    def close(self) -> None:
        self._server.stop(None).wait()


def run_resize(config: Config, prefill: int | None, decode: int | None, as_json: bool) -> None:
    if prefill is None and decode is None:
        raise ConfigError("Give --prefill, --decode or both.")
    if not (launcher := fetch_status(config).launcher):
        raise ConfigError("`disagg up` did not start this cluster. To resize it, start workers, or send them SIGTERM.")
    address = join_address(host_of(config.coordinator.address), split_address(launcher)[1])  # they share a machine
    (progress := console(progress=True)).print("Starting any new workers, and then draining any old ones.")
    try:
        with progress.status(""), contextlib.closing(rpc.Network.of(config).channel(address)) as channel:
            sizes = service.LauncherStub(channel).Resize(pb.Sizes(prefill=prefill, decode=decode))
    except grpc.RpcError as error:
        is_input = error.code() == grpc.StatusCode.INVALID_ARGUMENT
        raise (ConfigError if is_input else UnavailableError)(error.details()) from None
    if as_json:
        print_json({"prefill": sizes.prefill, "decode": sizes.decode})
    else:
        print(f"The pools have {sizes.prefill} prefill and {sizes.decode} decode workers.")
