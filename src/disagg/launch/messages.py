"""What the launcher and a process that it started say to each other, and that process's end of the pipe.

The launcher sends the config, which holds secrets and so cannot go on a command line. A process that cannot go on
answers with the reason, so that the launcher shows it once, however many processes fail in the same way.
"""

import contextlib

import msgspec

from disagg.config.loading import Loaded
from disagg.errors import ConfigError, DisaggError, UnavailableError
from disagg.net.children import parent_socket
from disagg.net.pipe import Pipe


class LaunchConfig(msgspec.Struct, frozen=True):
    loaded_json: str


class FatalError(msgspec.Struct, frozen=True):
    message: str  # with secrets concealed
    is_config_error: bool

    def to_exception(self) -> DisaggError:
        if self.is_config_error:
            return ConfigError(self.message)
        return UnavailableError(self.message)


def receive_config() -> Loaded:
    with contextlib.closing(_pipe_to_launcher()) as pipe:
        try:
            message = pipe.receive()
        except EOFError:
            raise UnavailableError("the launcher exited before it sent the config.") from None
    return Loaded.model_validate_json(message.loaded_json)


def report_fatal_error(error: DisaggError, message: str) -> None:
    """`message` describes the error to the user. It is dropped if the launcher has exited."""
    text = message.encode(errors="replace").decode()  # a file's name may hold bytes that are not UTF-8
    with contextlib.closing(_pipe_to_launcher()) as pipe, contextlib.suppress(EOFError):
        pipe.send(FatalError(text, is_config_error=isinstance(error, ConfigError)))


def _pipe_to_launcher() -> Pipe[LaunchConfig]:
    return Pipe(parent_socket(), msgspec.msgpack.Decoder(LaunchConfig))
