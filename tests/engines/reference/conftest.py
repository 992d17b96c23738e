import functools

import pytest
from support.tokenizer_kinds import write_tokenizer

from disagg.config.schema import ModelConfig
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.api.text import Tokenizer


@pytest.fixture(scope="session")
def load_tokenizer():
    """Gives the engine's tokenizer for a folder."""

    def load(folder, **options):
        return Tokenizer(Checkpoint(ModelConfig(name=str(folder)), weights=False), **options)

    return load


@pytest.fixture(scope="session")
def tokenizer_of(tmp_path_factory, load_tokenizer):
    """Gives transformers' tokenizer of a kind, and the engine's."""

    @functools.cache
    def both(kind):
        folder = tmp_path_factory.mktemp(kind)
        own = write_tokenizer(kind, folder)
        return own, load_tokenizer(folder, trust_remote_code=True)

    return both
