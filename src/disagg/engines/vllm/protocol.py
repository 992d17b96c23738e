"""What the vLLM connector, the gateway and the launcher agree on. It does not import vLLM."""

import hmac
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field

from disagg.config.schema import Role, Section, SecurityConfig, TransferConfig
from disagg.config.values import Address, Advertised, Duration, OneOrMore
from disagg.contract.slices import Ticket
from disagg.errors import ConfigError

VERSIONS = ("0.32", "0.35")
EVENTS_SECRET = "DISAGG_EVENTS_SECRET"  # in a server's environment, if the relay of its KV events is guarded


def check_version(version: str) -> None:
    """A cache's bytes mean what that version's source says, and vLLM changes it often."""
    if ".".join(version.split(".")[:2]) not in VERSIONS:
        raise ConfigError(f"disagg's connector does not know vLLM {version}. Install {' or '.join(VERSIONS)}.")


def api_key(security: SecurityConfig) -> str | None:
    """For a vLLM server's HTTP API. That is not encrypted, so this must not give the token away."""
    return security.derive("vllm")


class Settings(Section):
    """`kv_connector_extra_config`. docs/vllm.md explains each."""

    kv_lease_duration: Duration = 30.0
    coordinator: Address | None = None
    http_address: Address | None = None
    id: str | None = None
    role: Role | None = None
    address: Address = "127.0.0.1:0"
    advertise: Advertised | None = None
    nics: Annotated[tuple[str, ...], OneOrMore] = ()
    transfer: TransferConfig = TransferConfig()
    security: SecurityConfig = SecurityConfig()
    weights: str | None = None
    events: tuple[str, str, str] | None = None  # endpoints for its KV events, their replay and /kv_recover
    capacity: Annotated[int, Field(ge=0, lt=2**31)] = 0
    max_queued: Annotated[int, Field(ge=0, le=2**24)] | None = None


class Offer(BaseModel):
    """The `kv_transfer_params` that prefill returns, and that a proxy hands to decode unchanged."""

    do_remote_prefill: Literal[True] = True
    do_remote_decode: Literal[False] = False
    remote_request_id: Annotated[str, Field(max_length=256)]  # the handoff's id, from which its siblings' follow
    remote_num_tokens: Annotated[int, Field(ge=1, lt=2**31)]  # the cut
    remote_sources: Annotated[list[Address], Field(min_length=1, max_length=64)]
    remote_lease: Duration = 30.0
    remote_cached_tokens: int = 0
    remote_choices: Annotated[int, Field(ge=1)] = 1  # of each prompt, that prefill holds
    remote_later_prompts: bool = False  # whether it holds the call's other prompts too
    remote_signature: Annotated[str, Field(max_length=64)] = ""

    def signed(self, security: SecurityConfig) -> Self:
        """Decode shows the token to the sources, so it must dial only those that a holder of the token has named."""
        signature = security.derive(f"offer {self.remote_request_id!r} {self.remote_sources}")
        return self.model_copy(update={"remote_signature": signature or ""})

    def is_genuine(self, security: SecurityConfig) -> bool:
        return not security.secret or hmac.compare_digest(
            self.remote_signature.encode(), self.signed(security).remote_signature.encode()
        )

    @property
    def ticket(self) -> Ticket:
        return Ticket(self.remote_request_id, self.remote_num_tokens)


def connector_config(role: Role, on_failure: str, settings: Settings) -> dict[str, Any]:
    """For `--kv-transfer-config`."""
    return {
        "kv_connector": "DisaggConnector",
        "kv_connector_module_path": "disagg.connectors.vllm",
        "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
        "kv_load_failure_policy": on_failure,
        "kv_connector_extra_config": settings.model_dump(mode="json"),
    }
