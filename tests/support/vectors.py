import json
import os
from pathlib import Path

import pytest


def cases(name):
    """DISAGG_VECTORS names another folder of vectors."""
    folder = Path(os.environ.get("DISAGG_VECTORS") or Path(__file__).parents[1] / "conformance" / "vectors")
    return json.loads((folder / f"{name}.json").read_text())["cases"]


def of_kind(name, kind):
    return pytest.mark.parametrize("case", [c for c in cases(name) if c["kind"] == kind], ids=lambda case: case["id"])
