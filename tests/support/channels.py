"""Channels for tests that call a process of a cluster directly."""

from disagg import SecurityConfig
from disagg.net import rpc


def open_channel(address):
    return rpc.Network(SecurityConfig(), 60).channel(address)
