"""One commit of the model for all of a cluster's processes, however long it runs and wherever they start."""

from collections.abc import Sequence

from disagg.config.loading import Loaded
from disagg.engines.checkpoint import Checkpoint


def fetch_model(loaded: Loaded, load_formats: Sequence[str] = ()) -> Loaded:
    """Bring its small files, and its weights in these formats, to this machine. The result's revision is a commit."""
    if not load_formats:
        return _pin_revision(loaded, Checkpoint(loaded.config.model, weights=False))
    for load_format in load_formats:
        loaded = _pin_revision(loaded, Checkpoint(loaded.config.model, weights=True, load_format=load_format))
    return loaded


def _pin_revision(loaded: Loaded, checkpoint: Checkpoint) -> Loaded:
    if not checkpoint.commit:  # a local folder
        return loaded
    return loaded.override({"model.revision": checkpoint.commit})
