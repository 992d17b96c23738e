"""Most of these run only in an environment that has vLLM: see scripts/test-vllm."""

import contextlib
import importlib.util

import pytest

NEED_VLLM = ["test_real_servers.py", "test_scheduler_driven.py", "test_siblings.py"]
collect_ignore = [] if importlib.util.find_spec("vllm") else NEED_VLLM


@pytest.fixture
def pair(random_model):
    from support.vllm_pair import Pair

    with contextlib.ExitStack() as stack:

        def make(prefill=None, decode=None, **both):
            made = Pair(random_model("llama"), both | (prefill or {}), both | (decode or {}))
            for action in (made.process.join, made.process.kill, made.decode.close):
                stack.callback(action)
            return made

        yield make
