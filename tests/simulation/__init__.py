"""A cluster under faults, on a fake clock, with every choice drawn from one seed.

The product's own code runs wherever it decides anything: each rank's control loop and its links, the cache, pins,
the scheduler, the registry, the router and the gateway's attempts. Simulated are time, the network, the UCX loop, the
model, and the glue that asyncio is in the real processes.
"""
