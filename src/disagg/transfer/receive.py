"""What an engine holds of a handoff that it receives."""

from disagg.transfer.handoff import Handoff


class Receive(Handoff):
    """Made by `Agent.receive`. Success is this rank's commit: until then its blocks must not be read."""
