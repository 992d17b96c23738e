"""For vLLM's `--middleware`, since its own check of the API key leaves every route outside /v1 open."""

import os

from starlette.types import ASGIApp

from disagg.net.web import KeyGuard


class EveryRoute(KeyGuard):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app, os.environ["VLLM_API_KEY"], open_paths=("/health", "/metrics"))
