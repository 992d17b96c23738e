"""vLLM's real engine core and scheduler, over an executor that has vLLM's real cache tensors but no model.

In place of a forward pass it writes, for each token, values that follow from all the tokens up to it. And it first
checks that everything which a real pass would read is exactly what it would have written itself. The cache starts as
NaN, and blocks are zeroed only where vLLM's scheduler asks for it.
"""

import copy
import operator
import time
import types
import zlib

import torch
import vllm.config as configs
from vllm import SamplingParams
from vllm.distributed import parallel_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.utils import allocate_kv_cache

from disagg.engines.vllm.figures import LoadFigures
from disagg.errors import DisaggError
from disagg.net import wire
from disagg.v1.worker_pb2 import Outcome

HEADS, DIM, WINDOW = 2, 16, 40
CONV_COLUMNS = 3
SECTIONS = (2, 2, 4)  # heads of q, k and v in the conv window; each has 2 channels


def _name(layer):
    return f"model.layers.{layer}.attn"


def _describe(kind, config):
    """One layer, as this version of vLLM describes it."""
    ranks, size = config.parallel_config.tensor_parallel_size, config.cache_config.block_size
    attention = {"block_size": size, "num_kv_heads": max(1, HEADS // ranks), "head_size": DIM, "dtype": torch.float32}
    state = {
        "block_size": config.model_config.max_model_len,
        "shapes": ((CONV_COLUMNS + config.drafts, 2 * sum(SECTIONS) // ranks), (4 // ranks, 2, 2)),
        "dtypes": (torch.float32,) * 2,
        "page_size_padded": attention["num_kv_heads"] * size * 2 * DIM * 4,
        "mamba_type": MambaAttentionBackendEnum.GDN_ATTN,
    }
    if config.caches_state:
        state["block_size"] = size
    if not hasattr(specs, "KVCacheLayerConfig"):
        if config.caches_state:
            state["mamba_cache_mode"] = "align"
        if kind == "window":
            return specs.SlidingWindowSpec(**attention, sliding_window=WINDOW)
        return specs.MambaSpec(**state) if kind == "state" else specs.FullAttentionSpec(**attention)
    manager = getattr(
        managers, {"full": "FullAttention", "window": "SlidingWindow", "state": "Mamba"}[kind] + "Manager"
    )
    params = {"full": {}, "window": {"sliding_window": WINDOW}, "state": {"enable_prefix_caching": config.caches_state}}
    policy = specs.ManagerConfig(manager, manager.Params(**params[kind]))
    return specs.KVCacheLayerConfig(
        policy, specs.MambaSpec(**state) if kind == "state" else specs.AttentionSpec(**attention)
    )


def _values(tokens, salt, layer, heads, width):
    """[count, head, width]: what stands for the first `count` of `tokens`, from none to all."""
    seeds = [zlib.crc32(repr((salt, layer)).encode())]
    for token in tokens:
        seeds.append(zlib.crc32(b"%d," % token, seeds[-1]))
    seeds = torch.tensor(seeds)[:, None, None] % 2**12
    return seeds * 2.0**10 + torch.tensor(list(heads))[:, None] * 64 + torch.arange(width)


def _tokens_of(request, count):
    """With async scheduling, the scheduler has yet to hear of the last few that were sampled."""
    tokens = list(request.all_token_ids)
    while len(tokens) < count:
        tokens.append(sum(tokens) % 200)
    return tokens


class Executor:
    def __init__(self, config):
        self.config, self.ranks = config, config.parallel_config.tensor_parallel_size
        self.computed = []  # (request, how many tokens), for each pass
        self.pause = 0

    def __getattr__(self, name):  # warming up and the like
        return {"supported_tasks": ("generate",), "is_sleeping": False, "max_concurrent_batches": 1}.get(
            name, lambda *_, **__: []
        )

    def get_kv_cache_specs(self):
        return [
            {_name(layer): _describe(kind, self.config) for layer, kind in enumerate(self.config.kinds)}
        ] * self.ranks

    get_kv_cache_layer_configs = get_kv_cache_specs

    def get_supported_kv_cache_layouts(self):
        return [[self.config.layout]] * self.ranks

    def determine_available_memory(self):
        return [self.config.memory // min(HEADS, self.ranks)] * self.ranks

    def initialize_from_config(self, caches):
        self.groups, self.pages, self.connectors = caches[0].kv_cache_groups, [], []
        self.blocks, self.zeroes = caches[0].num_blocks, caches[0].needs_kv_cache_zeroing
        backend = types.SimpleNamespace(get_name=lambda: self.config.backend)
        layer = types.SimpleNamespace(get_attn_backend=lambda: backend, conv_kernel_size=CONV_COLUMNS + 1)
        for rank, cache in enumerate(caches):
            splits = [self._kernel_block(group) for group in self.groups] if self.config.kernel_block else None
            self.pages.append(
                pages := allocate_kv_cache(cache, torch.device("cpu"), KVCacheLayout[self.config.layout], splits)
            )
            for page in pages.values():
                page.view(torch.float32).fill_(torch.nan)
            self.config.compilation_config.static_forward_context.update(dict.fromkeys(pages, layer))
            parallel_state.get_tensor_model_parallel_rank = lambda rank=rank: rank
            with configs.set_current_vllm_config(self.config):
                self.connectors.append(KVConnectorFactory.create_connector(self.config, KVConnectorRole.WORKER, cache))
                self.connectors[-1].register_kv_caches(pages)

    def _kernel_block(self, group):
        is_state = self.config.kinds[int(group.layer_names[0].split(".")[2])] == "state"
        return self.config.model_config.max_model_len if is_state else self.config.kernel_block

    def init_kv_output_aggregator(self, connector):
        self.aggregator = KVOutputAggregator.from_connector(connector, self.ranks)

    def get_kv_connector_handshake_metadata(self):
        return [{(0, rank): connector.get_handshake_metadata()} for rank, connector in enumerate(self.connectors)]

    def run(self, scheduler, step):
        sampled = {}
        for connector in self.connectors:
            connector.handle_preemptions(copy.deepcopy(step.kv_connector_metadata))
        for block in step.new_block_ids_to_zero or ():
            self._zero(block)
        for order in getattr(step, "kv_cache_block_copies", None) or ():
            self._copy(order.src_block_id, order.dst_block_id)
        if step.num_scheduled_tokens:
            time.sleep(self.pause)
        for name, count in step.num_scheduled_tokens.items():
            request, tables = scheduler.requests[name], scheduler.kv_cache_manager.get_block_ids(name)
            stop = request.num_computed_tokens
            for rank in range(self.ranks):
                self._forward(rank, request, tables, stop - count, stop)
            self.computed.append((name, count))
            sampled[name] = _tokens_of(request, stop + 1)[stop:] if stop >= request.num_tokens else []
        outputs = []
        for connector in self.connectors:
            connector.bind_connector_metadata(copy.deepcopy(step.kv_connector_metadata))
            connector.start_load_kv(None)
            results = connector.get_transfer_results(step.finished_req_ids)
            transfers = KVConnectorOutput(
                results.finished_sending,
                results.finished_recving,
                failed_recving=results.failed_recving,
                kv_connector_worker_meta=copy.deepcopy(connector.build_connector_worker_meta()),
            )
            connector.clear_connector_metadata()
            fields = {"req_ids": list(sampled), "sampled_token_ids": list(sampled.values())}
            if "req_id_to_index" in ModelRunnerOutput.__dataclass_fields__:
                fields["req_id_to_index"] = {name: index for index, name in enumerate(sampled)}
            outputs.append(ModelRunnerOutput(**fields, kv_connector_output=transfers))
        return self.aggregator.aggregate(outputs)

    def _zero(self, block):
        for pages in self.pages:
            for layer, kind in enumerate(self.config.kinds):
                if kind != "state":
                    pages[_name(layer)].unflatten(0, (self.blocks, -1))[block] = 0

    def _copy(self, source, destination):
        for pages in self.pages:
            for page in pages.values():
                blocks = page.unflatten(0, (self.blocks, -1))
                blocks[destination] = blocks[source].clone()

    def _forward(self, rank, request, tables, start, stop):
        tokens, salt = _tokens_of(request, stop)[:stop], request.cache_salt

        def own(heads):
            return range(
                rank * heads // self.ranks, max(rank * heads // self.ranks + 1, (rank + 1) * heads // self.ranks)
            )

        def state_after(count, layer):
            conv = torch.cat(
                [_values(tokens, salt, (layer, i), own(n), 6)[count].view(-1, 3) for i, n in enumerate(SECTIONS)]
            )
            return conv.T.flatten(), _values(tokens, salt, layer, own(4), 4)[count].flatten()

        for group, table in zip(self.groups, tables, strict=True):
            for name in group.layer_names:
                page, kind = self.pages[rank][name], self.config.kinds[layer := int(name.split(".")[2])]
                size = self.config.cache_config.block_size
                if kind == "state":
                    if self.config.caches_state:  # the state moves on to the block of the pass's last token
                        table = table[: (stop - 1) // size + 1]
                        if start:
                            page[table[-1]] = page[table[(start - 1) // size]].clone()
                    slot = page[table[-1], 0, 0].view(torch.float32)
                    conv, state = state_after(start, layer)
                    state_offset = len(conv) // CONV_COLUMNS * (CONV_COLUMNS + self.config.drafts)
                    held = slot[: len(conv)], slot[state_offset:][: len(state)]
                    for part, before, after in zip(held, (conv, state), state_after(stop, layer), strict=True):
                        assert not start or torch.equal(part, before), f"{name} has the wrong state at token {start}"
                        part[:] = after
                    continue
                first = max(0, start + 1 - WINDOW) if kind == "window" else 0
                positions = torch.arange(-(-stop // size) * size)
                places = torch.tensor(table)[positions // size] * size + positions % size
                blocks, offsets = places // page.shape[2], places % page.shape[2]
                values = _values(tokens, salt, layer, own(HEADS), 2 * DIM)[1:]
                held = page[blocks[first:start], :, offsets[first:start]]
                assert torch.equal(held, values[first:start]), f"{name}: a token before {start} is wrong"
                page[blocks[start:stop], :, offsets[start:stop]] = values[start:]
                if self.zeroes:  # a kernel reads whole blocks, and a mask does not hide a NaN
                    assert not page[blocks[stop:], :, offsets[stop:]].any(), f"{name}: a place past {stop} is stale"


class Server:
    def __init__(self, model, role, kinds=("full",) * 2, ranks=1, block_size=16, policy="fail", extra=None, **cache):
        caches_state = cache.pop("caches_state", False)
        self._overlaps = cache.pop("overlaps", False)  # as vLLM's async scheduling does, which is its default
        self._in_flight = []
        transfer = configs.KVTransferConfig(
            kv_connector="DisaggConnector",
            kv_connector_module_path="disagg.connectors.vllm",
            kv_role=role,
            kv_load_failure_policy=policy,
            kv_connector_extra_config={"transfer": {"message_size": "4KiB"}} | (extra or {}),
        )
        if "outer_policy" in cache:
            keys = ("kv_connector", "kv_connector_module_path", "kv_role", "kv_load_failure_policy")
            entry = {key: getattr(transfer, key) for key in (*keys, "kv_connector_extra_config")}
            transfer = configs.KVTransferConfig(
                kv_connector="MultiConnector",
                kv_role=role,
                kv_load_failure_policy=cache.pop("outer_policy"),
                kv_connector_extra_config={"connectors": [entry]},
            )
        config = configs.VllmConfig(
            model_config=configs.ModelConfig(str(model), dtype="float32", max_model_len=160, enforce_eager=True),
            cache_config=configs.CacheConfig(
                block_size=block_size, enable_prefix_caching=caches_state or "state" not in kinds
            ),
            scheduler_config=configs.SchedulerConfig(
                max_model_len=160,
                is_encoder_decoder=False,
                max_num_batched_tokens=48,
                max_num_seqs=8,
                async_scheduling=False,
            ),
            device_config=configs.DeviceConfig("cpu"),
            kv_transfer_config=transfer,
        )
        config.scheduler_config.disable_hybrid_kv_cache_manager = False
        config.parallel_config.tensor_parallel_size = ranks
        defaults = {"kinds": kinds, "layout": "LBHNC", "backend": "FLASH_ATTN", "memory": 2**20}
        defaults |= {"kernel_block": None, "drafts": 0, "caches_state": caches_state}
        config.scheduler_config.async_scheduling = self._overlaps
        config.parallel_config.data_parallel_size = cache.pop("replicas", 1)
        if caches_state:
            config.cache_config.mamba_block_size = block_size
            config.cache_config.mamba_cache_mode = "align"
        vars(config).update(defaults | cache)
        self.core = EngineCore(config, Executor, False)
        self.scheduler, self.executor, self.outputs = self.core.scheduler, self.core.model_executor, {}
        connector = self.scheduler.connector
        self.connector = getattr(connector, "_connectors", [connector])[0]
        self.side = self.connector._scheduler
        self.published = []  # to gateways
        self.side.reporter.publish = lambda gateway, outcome: self.published.append(outcome)
        self.loads = []  # an outcome for each, in either order
        self._conclude = self.side.loads._conclude
        self.side.loads._conclude = self._record_load
        self.steps = 0

    def _record_load(self, load, result):
        if isinstance(result, DisaggError):
            self.loads.append(Outcome(failure=wire.encode_failure(result)))
        elif load.source is not None:
            self.loads.append(Outcome(report=result))
        self._conclude(load, result)

    def add(self, name, prompt, max_tokens, params, salt=None, options=None):
        """`options` are those of vLLM's Request, and under "sampling" those of its SamplingParams."""
        options = dict(options or {})
        sampling = SamplingParams(
            max_tokens=max_tokens,
            ignore_eos=True,
            extra_args={"kv_transfer_params": params},
            **options.pop("sampling", {}),
        )
        hasher = self.core.request_block_hasher
        request = Request(name, list(prompt), sampling, None, cache_salt=salt, block_hasher=hasher, **options)
        self.scheduler.add_request(request)

    def add_all(self, requests, params=None):
        for name, prompt in requests:
            self.add(name, prompt, 1, params or {"do_remote_decode": True})

    def abort(self, *names):
        self.scheduler.finish_requests(names, RequestStatus.FINISHED_ABORTED)

    def get(self, path):
        """An attribute, for a caller in another process."""
        return operator.attrgetter(path)(self)

    def figures(self):
        return LoadFigures(self.side, self.scheduler.kv_cache_manager.block_pool).read()

    def limit_step(self, tokens):
        self.scheduler.max_num_scheduled_tokens = tokens

    def slow_down(self, seconds):
        """Each forward pass takes this long."""
        self.executor.pause = seconds

    def turn_away(self, name, params):
        """As vLLM's front end reports a request that it has refused."""
        sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": params})
        self.scheduler.add_request(Request(name, [0], sampling, None, abort_immediately=True))
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def mishandle(self, name, fault):
        """Do to a finished request's blocks what vLLM has promised not to, and take the step that follows."""
        manager, request = self.scheduler.kv_cache_manager, self.scheduler.requests[name]
        table = manager.get_blocks(name).blocks[0]
        if fault == "free":
            manager.free(request)
        elif fault == "free a block":
            manager.block_pool.free_blocks(table[:1])
        elif fault == "swap":
            table[:2] = table[1::-1]
        elif fault == "relabel":
            table[0].reset_hash()
            table[0].set_block_hash(table[1].block_hash, table[1].block_hash_num_tokens)
        elif fault == "preempt":
            manager.free(request)
            request.num_preemptions += 1
        self.step()

    def step(self):
        if self.scheduler.has_requests():
            self.steps += 1
            step = self.scheduler.schedule()
            self._in_flight.append((step, self.executor.run(self.scheduler, step)))
            if self._overlaps and len(self._in_flight) < 2:
                return
        if self._in_flight:
            for batch in self.scheduler.update_from_output(*self._in_flight.pop(0)).values():
                self.outputs |= {output.request_id: output for output in batch.outputs if output.finished}

    def result(self, name):
        """Its finish reason and its `kv_transfer_params`, once it has them."""
        return (output := self.outputs.get(name)) and (str(output.finish_reason), output.kv_transfer_params)

    def is_idle(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return not self.scheduler.requests and pool.get_num_free_blocks() == pool.num_gpu_blocks - 1

    def close(self):
        for connector in (self.scheduler.connector, *self.executor.connectors):
            connector.shutdown()


def serve(pipe):
    """Runs one server after another in a process of its own, and steps it between calls."""
    server = None
    while True:
        if pipe.poll(0.002 if server else None):
            method, *values = pipe.recv()
            if method == "start":
                model, options = values
                server = Server(model, "kv_producer", **options)
                pipe.send(None)
            else:
                pipe.send(getattr(server, method)(*values))
            if method == "close":
                server = None
        if server:
            server.step()
