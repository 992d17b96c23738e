"""Every setting, with its default and its meaning."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from disagg.config.values import (
    Address,
    Advertised,
    AnyCase,
    Count,
    Device,
    Duration,
    OneOrMore,
    Size,
    UcxSettings,
    format_size,
    split_words,
)

Role = Literal["prefill", "decode"]
ROLES: tuple[Role, ...] = ("prefill", "decode")
LONGEST_MATCH = 8  # tokens that the n-gram drafter compares


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value


class ModelConfig(Section):
    name: Annotated[str, Field(min_length=1)] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face name, a checkpoint folder, or `random:ARCHITECTURE` for a tiny model with random weights."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    dtype: Annotated[Literal["float32", "bfloat16", "float16"], AnyCase] = "float32"
    """Of the weights and the KV cache."""


class CoordinatorConfig(Section):
    address: Address = "127.0.0.1:50051"
    """Where the coordinator listens, and where the other processes find it."""


class GatewayConfig(Section):
    address: Address = "127.0.0.1:8000"
    """Where the OpenAI API listens."""


class PoolConfig(Section):
    workers: Annotated[Count, Field(ge=1, le=1024)] = 1
    """How many `disagg up` starts, and the gateway's `/health` waits for."""
    engine: Annotated[Literal["reference", "vllm"], AnyCase] = "reference"
    """The built-in engine on transformers, or [vLLM](vllm.md)."""
    vllm_args: Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], BeforeValidator(split_words)] = ()
    """More arguments for `vllm serve`, as a list or a line. They override those that disagg gives."""
    devices: Annotated[tuple[Device, ...], OneOrMore, Field(min_length=1)] = ("cpu",)
    """`cpu`, or `cuda:N`. They are dealt out to the first worker's ranks, then the next's, and round again."""
    nics: Annotated[tuple[str, ...], OneOrMore] = ()
    """UCX devices such as `mlx5_0:1` or `eth0`, dealt out in the same way. By default UCX chooses."""
    tensor_parallel: Annotated[Count, Field(ge=1, le=64)] = 1
    """Ranks in each worker, each a process. The pools may differ, if one's number divides the other's."""
    block_size: Annotated[Count, Field(ge=1, le=65536)] = 16
    """Tokens in a block."""
    cache_size: Size = 512 * 2**20
    """Memory for each rank's blocks and slots. Too little for the model's context lowers the length limit."""
    chunk_tokens: Annotated[Count, Field(ge=1)] = 512
    """The most prompt tokens computed in one step. A chunk's blocks travel while the next is computed."""
    prefix_cache: bool = True
    """Whether to keep finished blocks and state checkpoints, while there is room, for prompts that start alike."""
    max_requests: Annotated[Count, Field(ge=1, le=65536)] = 64
    """The most requests that hold blocks in one worker. Others queue."""
    threads: Annotated[Count, Field(ge=1, le=4096)] | None = None
    """Compute threads in each rank. By default the cores are divided among all ranks of both pools."""
    address: Address = "127.0.0.1:0"
    """Where a worker listens. Port 0 is any free one; from another, `disagg up` counts up."""
    advertise: Advertised | None = None
    """Where others reach a worker, if not at `address`: a host, or a host and the port that is forwarded to it."""

    def placement(self, rank: int) -> tuple[str, str | None]:
        """The device and the NIC of a rank, counted through the pool's workers."""
        return self.devices[rank % len(self.devices)], self.nics[rank % len(self.nics)] if self.nics else None

    @property
    def drafts(self) -> int:
        """The most draft tokens in a step."""
        return 0


class SpeculativeConfig(Section):
    method: Annotated[Literal["ngram"], AnyCase] = "ngram"
    """`ngram` proposes what followed the latest earlier occurrence of the request's last few tokens."""
    tokens: Annotated[Count, Field(ge=1, le=32)] = 3
    """The most draft tokens in a step."""
    min_match: Annotated[Count, Field(ge=1, le=LONGEST_MATCH)] = 1
    """The fewest tokens that must match, up to 8. More gives fewer and better drafts."""


class DecodeConfig(PoolConfig):
    max_awaiting: Annotated[Count, Field(ge=1)] = 16
    """The most requests in one worker that hold blocks while they wait for prefill."""
    speculative: SpeculativeConfig | None = None
    """Speculative decoding, which is off unless given. It changes outputs only as batching does, by rounding."""

    @property
    def drafts(self) -> int:
        return self.speculative.tokens if self.speculative else 0


class TransferConfig(Section):
    """How handoffs move. An `Agent` takes one too: `TransferConfig(path="tcp", message_size="4MiB")`."""

    path: Annotated[Literal["auto", "shm", "tcp", "cuda_ipc", "rdma"], AnyCase] = "auto"
    """`auto` takes the best there is. Any other is required, and refused at start if it is not to be had."""
    message_size: Annotated[Size, Field(ge=2**10, le=2**30)] = 2 * 2**20
    """Bytes in each UCX message, from 1KiB to 1GiB. The receiver's setting counts."""
    in_flight: Annotated[Count, Field(ge=1, le=64)] = 4
    """Messages in flight for each handoff. The receiver's setting counts."""
    checksum: bool = True
    """Whether to check the bytes end to end. They are checked if either side asks."""
    map_pools: bool = True
    """Whether, over `shm`, decode maps prefill's pool read-only and copies from it. Both sides must allow it."""
    backend: Annotated[Literal["auto", "native", "ucxx"], AnyCase] = "auto"
    """`auto` takes the compiled data loop, or if that is absent the slower ucxx one, with a notice."""
    staging: Annotated[Literal["auto", "always"], AnyCase] = "auto"
    """`auto` sends through the staging ring from GPUs and with `path: rdma`. `always` does so from any memory."""
    staging_size: Size = 64 * 2**20
    """Each rank's staging ring, on its device. Half is for sending and half for receiving."""
    ucx_library: Annotated[str, Field(min_length=1)] = "auto"
    """`system`, `wheel`, or the prefix of a UCX. `auto` takes the system's if it is recent enough."""
    ucx: UcxSettings = {}
    """UCX's own settings, such as `{IB_GID_INDEX: 3}`. The same name in the environment wins."""
    queue_timeout: Duration = 300.0
    """How long a handoff may wait for a prefill worker to take it up, or for a destination to ask for it."""
    stall_timeout: Duration = 10.0
    """How long a peer may show no sign of life. A long prefill is not a stall."""
    on_failure: Annotated[Literal["recompute", "fail"], AnyCase] = "recompute"
    """What a decode worker does after a lost peer or a timeout. A contract violation always fails the request."""

    @field_validator("staging_size")
    @classmethod
    def _holds_a_message_each_way(cls, size: int, known: ValidationInfo, /) -> int:
        if size < (least := 2 * known.data.get("message_size", 0)):
            raise ValueError(f"{format_size(size)} is less than two messages. Make it at least {format_size(least)}.")
        return size


class RoutingConfig(Section):
    policy: Annotated[Literal["kv_aware", "least_loaded", "round_robin"], AnyCase] = "kv_aware"
    """How workers are picked. With no index of cached prefixes, `kv_aware` ranks by load as `least_loaded` does."""
    local_prefill_tokens: Annotated[Count, Field(ge=0)] = 0
    """A prompt of at most this many tokens is computed by its decode worker, with no handoff."""


class StoreConfig(Section):
    backend: Annotated[Literal["none"], AnyCase] = "none"
    """The shared prefix store. There is none."""


class DebugConfig(Section):
    audit: bool = False
    """Fill unowned blocks with NaN, so that a stale read shows, and let `disagg verify` read caches and logits."""


class Config(Section):
    model: ModelConfig = ModelConfig()
    coordinator: CoordinatorConfig = CoordinatorConfig()
    gateway: GatewayConfig = GatewayConfig()
    prefill: PoolConfig = PoolConfig()
    decode: DecodeConfig = DecodeConfig()
    transfer: TransferConfig = TransferConfig()
    routing: RoutingConfig = RoutingConfig()
    store: StoreConfig = StoreConfig()
    debug: DebugConfig = DebugConfig()

    def pool(self, role: Role) -> PoolConfig:
        return self.prefill if role == "prefill" else self.decode
