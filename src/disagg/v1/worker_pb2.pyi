from disagg.v1 import contract_pb2 as _contract_pb2
from disagg.v1 import coordinator_pb2 as _coordinator_pb2
from disagg.v1 import transfer_pb2 as _transfer_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HandoffOutcome(_message.Message):
    __slots__ = ("report", "failure")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    report: Report
    failure: _contract_pb2.Failure
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ..., failure: _Optional[_Union[_contract_pb2.Failure, _Mapping]] = ...) -> None: ...

class ReleaseReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DrainReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("ticket", "incarnation", "tokens", "cache_salt", "audit", "audit_from")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    AUDIT_FIELD_NUMBER: _ClassVar[int]
    AUDIT_FROM_FIELD_NUMBER: _ClassVar[int]
    ticket: _contract_pb2.Ticket
    incarnation: str
    tokens: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: str
    audit: bool
    audit_from: int
    def __init__(self, ticket: _Optional[_Union[_contract_pb2.Ticket, _Mapping]] = ..., incarnation: _Optional[str] = ..., tokens: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., audit: bool = ..., audit_from: _Optional[int] = ...) -> None: ...

class PrefillReply(_message.Message):
    __slots__ = ("failure", "cached_tokens", "audit_digest", "queue_ms", "prefill_ms", "store_tokens", "store_miss")
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    AUDIT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    QUEUE_MS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_MS_FIELD_NUMBER: _ClassVar[int]
    STORE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STORE_MISS_FIELD_NUMBER: _ClassVar[int]
    failure: _contract_pb2.Failure
    cached_tokens: int
    audit_digest: bytes
    queue_ms: float
    prefill_ms: float
    store_tokens: int
    store_miss: str
    def __init__(self, failure: _Optional[_Union[_contract_pb2.Failure, _Mapping]] = ..., cached_tokens: _Optional[int] = ..., audit_digest: _Optional[bytes] = ..., queue_ms: _Optional[float] = ..., prefill_ms: _Optional[float] = ..., store_tokens: _Optional[int] = ..., store_miss: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("max_tokens", "temperature", "top_p", "seed", "logprobs", "ignore_eos")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    temperature: float
    top_p: float
    seed: int
    logprobs: int
    ignore_eos: bool
    def __init__(self, max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., logprobs: _Optional[int] = ..., ignore_eos: bool = ...) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ("pairing", "tokens", "sampling", "cache_salt", "audit", "generated")
    PAIRING_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    AUDIT_FIELD_NUMBER: _ClassVar[int]
    GENERATED_FIELD_NUMBER: _ClassVar[int]
    pairing: _coordinator_pb2.Pairing
    tokens: _containers.RepeatedScalarFieldContainer[int]
    sampling: Sampling
    cache_salt: str
    audit: bool
    generated: int
    def __init__(self, pairing: _Optional[_Union[_coordinator_pb2.Pairing, _Mapping]] = ..., tokens: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., cache_salt: _Optional[str] = ..., audit: bool = ..., generated: _Optional[int] = ...) -> None: ...

class Logprob(_message.Message):
    __slots__ = ("token", "logprob")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    token: int
    logprob: float
    def __init__(self, token: _Optional[int] = ..., logprob: _Optional[float] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("handoff_id", "prefill_worker", "decode_worker", "transport", "kv_bytes", "state_bytes", "prefill_cached_tokens", "decode_cached_tokens", "recomputed_tokens", "accepted_draft_tokens", "fallback", "prefill_ms", "transfer_ms", "preemptions", "draft_tokens", "queue_ms", "commit_ms", "messages", "retries", "resumes", "store_tokens", "store_miss")
    HANDOFF_ID_FIELD_NUMBER: _ClassVar[int]
    PREFILL_WORKER_FIELD_NUMBER: _ClassVar[int]
    DECODE_WORKER_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_FIELD_NUMBER: _ClassVar[int]
    STATE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PREFILL_CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODE_CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    PREFILL_MS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_MS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_MS_FIELD_NUMBER: _ClassVar[int]
    COMMIT_MS_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    RETRIES_FIELD_NUMBER: _ClassVar[int]
    RESUMES_FIELD_NUMBER: _ClassVar[int]
    STORE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STORE_MISS_FIELD_NUMBER: _ClassVar[int]
    handoff_id: str
    prefill_worker: str
    decode_worker: str
    transport: str
    kv_bytes: int
    state_bytes: int
    prefill_cached_tokens: int
    decode_cached_tokens: int
    recomputed_tokens: int
    accepted_draft_tokens: int
    fallback: str
    prefill_ms: float
    transfer_ms: float
    preemptions: int
    draft_tokens: int
    queue_ms: float
    commit_ms: float
    messages: int
    retries: int
    resumes: int
    store_tokens: int
    store_miss: str
    def __init__(self, handoff_id: _Optional[str] = ..., prefill_worker: _Optional[str] = ..., decode_worker: _Optional[str] = ..., transport: _Optional[str] = ..., kv_bytes: _Optional[int] = ..., state_bytes: _Optional[int] = ..., prefill_cached_tokens: _Optional[int] = ..., decode_cached_tokens: _Optional[int] = ..., recomputed_tokens: _Optional[int] = ..., accepted_draft_tokens: _Optional[int] = ..., fallback: _Optional[str] = ..., prefill_ms: _Optional[float] = ..., transfer_ms: _Optional[float] = ..., preemptions: _Optional[int] = ..., draft_tokens: _Optional[int] = ..., queue_ms: _Optional[float] = ..., commit_ms: _Optional[float] = ..., messages: _Optional[int] = ..., retries: _Optional[int] = ..., resumes: _Optional[int] = ..., store_tokens: _Optional[int] = ..., store_miss: _Optional[str] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "logprob", "top", "finish_reason", "report", "audit_logits")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    AUDIT_LOGITS_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprob: float
    top: _containers.RepeatedCompositeFieldContainer[Logprob]
    finish_reason: str
    report: Report
    audit_logits: bytes
    def __init__(self, id: _Optional[int] = ..., logprob: _Optional[float] = ..., top: _Optional[_Iterable[_Union[Logprob, _Mapping]]] = ..., finish_reason: _Optional[str] = ..., report: _Optional[_Union[Report, _Mapping]] = ..., audit_logits: _Optional[bytes] = ...) -> None: ...

class Audit(_message.Message):
    __slots__ = ("prefill_digest", "decode_digest", "values")
    class ValuesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    PREFILL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    DECODE_DIGEST_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    prefill_digest: bytes
    decode_digest: bytes
    values: _containers.ScalarMap[str, bytes]
    def __init__(self, prefill_digest: _Optional[bytes] = ..., decode_digest: _Optional[bytes] = ..., values: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class GenerateReply(_message.Message):
    __slots__ = ("token", "failure", "audit", "retry")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    AUDIT_FIELD_NUMBER: _ClassVar[int]
    RETRY_FIELD_NUMBER: _ClassVar[int]
    token: Token
    failure: _contract_pb2.Failure
    audit: Audit
    retry: _contract_pb2.Failure
    def __init__(self, token: _Optional[_Union[Token, _Mapping]] = ..., failure: _Optional[_Union[_contract_pb2.Failure, _Mapping]] = ..., audit: _Optional[_Union[Audit, _Mapping]] = ..., retry: _Optional[_Union[_contract_pb2.Failure, _Mapping]] = ...) -> None: ...
