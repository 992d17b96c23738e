"""Looks inside an agent, at what its control loop knows."""


def receiving(agent):
    """The states of its receives that have blocks."""
    return list(agent._handoffs.claims.by_receive)


def sending(agent):
    return list(agent._handoffs.offers.live.values())


def on_the_loop(agent, action, *arguments):
    agent._fabric.events.call_soon(action, *arguments)
