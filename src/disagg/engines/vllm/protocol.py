"""What the vLLM connector, the launcher and a proxy agree on. It does not import vLLM."""

import hmac
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from disagg.config.schema import DecodeConfig, Role, Section, SecurityConfig, TransferConfig
from disagg.config.values import Address, Advertised, Duration, OneOrMore
from disagg.contract.slices import Ticket
from disagg.errors import ConfigError, RequestError

VERSIONS = ("0.32", "0.35")
EVENTS_SECRET = "DISAGG_EVENTS_SECRET"  # in a server's environment, if the relay of its KV events is guarded


def check_version(version: str) -> None:
    """A cache's bytes mean what that version's source says, and vLLM changes it often."""
    if ".".join(version.split(".")[:2]) not in VERSIONS:
        raise ConfigError(f"disagg's connector does not know vLLM {version}. Install {' or '.join(VERSIONS)}.")


class Settings(Section):
    """`kv_connector_extra_config`. docs/vllm.md explains each."""

    kv_lease_duration: Duration = 30.0
    coordinator: Address | None = None
    http_address: Address | None = None
    https: bool = False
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
    max_awaiting: Annotated[int, Field(ge=1)] = DecodeConfig.model_fields["max_awaiting"].default

    @property
    def lease(self) -> float:
        """Seconds for which one side waits for the other. A server that a gateway routes to has a queue to wait in."""
        if "kv_lease_duration" not in self.model_fields_set and self.http_address:
            return self.transfer.queue_timeout
        return self.kv_lease_duration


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

    @classmethod
    def read(cls, params: Mapping[str, Any], security: SecurityConfig) -> Self:
        try:
            offer = cls.model_validate({**params, "do_remote_prefill": True, "do_remote_decode": False})
        except ValidationError as error:
            first = error.errors()[0]
            field = "".join(map(str, first["loc"][:1]))
            raise RequestError(f"kv_transfer_params are not from disagg: {field}: {first['msg']}") from None
        expected = offer.signed(security).remote_signature
        if security.secret and not hmac.compare_digest(offer.remote_signature.encode(), expected.encode()):
            raise RequestError("kv_transfer_params are not signed")
        return offer

    def signed(self, security: SecurityConfig) -> Self:
        """Decode shows the token to the sources, so it must dial only those that a holder of the token has named."""
        signature = security.derive(f"offer {self.remote_request_id!r} {self.remote_sources}")
        return self.model_copy(update={"remote_signature": signature or ""})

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
