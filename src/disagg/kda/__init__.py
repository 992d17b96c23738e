"""KDA replay caches: speculative decoding over Kimi Delta Attention layers, for any engine.

The names in `__all__` are public. docs/kda.md is the guide, and examples/kda_replay.py a whole program.
"""

from disagg.errors import ReplayError
from disagg.kda.replay import PADDING_SLOT, ReplayCaches

__all__ = ["PADDING_SLOT", "ReplayCaches", "ReplayError"]
