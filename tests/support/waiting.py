import time


def eventually(condition, seconds=60):
    """Poll until `condition` gives something true, and return that. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result
