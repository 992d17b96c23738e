"""Lets a command that has started processes shut them down, whichever signal ends it."""

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Within this, SIGTERM and SIGHUP raise KeyboardInterrupt as SIGINT does, but only the first of them."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    previous = {number: signal.getsignal(number) for number in numbers}

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    for number in numbers:
        is_under_nohup = number == signal.SIGHUP and previous[number] == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
