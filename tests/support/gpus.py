import pytest
import torch


def needs_gpus(count):
    found = torch.cuda.device_count()
    return pytest.mark.skipif(found < count, reason=f"it needs {count} GPU(s), and this machine has {found}")
