"""These run in an environment that has vLLM: see scripts/test-vllm."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["*.py"]
