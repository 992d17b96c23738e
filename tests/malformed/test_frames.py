import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import libucx
import pytest
from support.commands import ROOT


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The module built with AddressSanitizer, and the environment that it needs."""
    runtimes = [subprocess.getoutput(f"cc -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    if not os.path.isabs(runtimes[0]):
        pytest.skip("this compiler has no AddressSanitizer")
    module, ucx = tmp_path_factory.mktemp("sanitized") / "_native.so", Path(libucx.__file__).parent
    flags = [
        "-shared",
        "-fPIC",
        "-O1",
        "-g",
        "-D_GNU_SOURCE",
        "-fsanitize=address",
        f"-I{sysconfig.get_path('include')}",
    ]
    sources = sorted((ROOT / "src/disagg/transport/native").glob("*.c"))
    subprocess.run(
        ["cc", *flags, f"-I{ucx}/include", *sources, f"-L{ucx}/lib", "-lucp", "-lucs", "-o", module], check=True
    )
    settings = {"ASAN_OPTIONS": "detect_leaks=0", "UCX_MEM_EVENTS": "n", "UCX_HANDLE_ERRORS": "none"}
    return module, settings | {"LD_PRELOAD": " ".join(runtimes)}


def feed(examples, *module, **environment):
    command = [sys.executable, "-m", "malformed.frames", str(examples), *module]
    result = subprocess.run(command, cwd=ROOT / "tests", env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


@pytest.mark.parametrize("examples", [40, pytest.param(5000, marks=[pytest.mark.soak, pytest.mark.timeout(1800)])])
class TestNoFrameReachesMemoryOutsideItsHandoff:
    def test_as_built(self, examples):
        assert "_native.abi3.so" in feed(examples)

    def test_under_address_sanitizer(self, examples, sanitized):
        assert str(sanitized[0]) in feed(examples, sanitized[0], **sanitized[1])
