"""disagg inside vLLM. Name this module as `kv_connector_module_path`, and `DisaggConnector` as `kv_connector`."""

import vllm

from disagg.engines.vllm.protocol import check_version

check_version(vllm.__version__)  # before importing anything of vLLM's that another version may not have

from disagg.engines.vllm.connector import DisaggConnector  # noqa: E402

__all__ = ["DisaggConnector"]
