import time


def eventually(condition, seconds=60):
    """Poll until `condition` gives something true, and return that. The limit only keeps a failure from hanging."""
    deadline, pause = time.monotonic() + seconds, 0.002
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause := min(0.1, pause * 1.3))
    return result
