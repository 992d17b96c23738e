import sys

import pytest

from disagg import ConfigError
from disagg.transport import library


@pytest.mark.parametrize("backends", [("native", "ucxx"), ("ucxx", "native")], ids=" to ".join)
def test_the_two_backends_speak_to_each_other(make_rig, path, backends):
    source, destination = ({"backend": backend, "path": path} for backend in backends)
    make_rig(source=source, destination=destination).assert_next_handoff_works()


def test_without_the_compiled_module_ucxx_serves_with_a_notice(make_rig, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "disagg.transport._native", None)
    library._notice.cache_clear()
    make_rig().assert_next_handoff_works()
    assert caplog.text.count("The ucxx backend is used instead") == 1
    with pytest.raises(ConfigError, match=r"transfer\.backend: disagg's compiled module is absent"):
        library.loop("native")
