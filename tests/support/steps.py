"""Ways to catch a worker at a chosen point."""

import contextlib
import itertools
import threading

import pytest


def after_step(monkeypatch, engine, number, action):
    """Run `action` on the model's thread once that many steps are computed."""
    step, count = engine.ranks.own.runner.step, itertools.count(1)

    def counted(*arguments):
        logits = step(*arguments)
        if next(count) == number:
            action()
        return logits

    monkeypatch.setattr(engine.ranks.own.runner, "step", counted)


@contextlib.contextmanager
def held_at_step(engines, number):
    """Holds whichever engine first gets that far, until the block ends. Gives a list that then has its name."""
    held, release = [], threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        for name, engine in engines.items():
            after_step(patch, engine, number, lambda name=name: held or held.append(name) or release.wait())
        try:
            yield held
        finally:
            release.set()


@contextlib.contextmanager
def deferred(owner, method):
    """Calls to a method are kept, and made when the block ends. Gives the list of them."""
    calls, original = [], getattr(owner, method)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, lambda *arguments: calls.append(arguments))
        yield calls
    for arguments in calls:
        original(*arguments)
