"""What a worker is told on Ray. No GPU is needed to check that."""

import contextlib
import dataclasses

import pytest
import zmq
from support.commands import run, write_config
from support.local import free_address

from disagg import ConfigError
from disagg.config.loading import Loaded
from disagg.config.schema import Config
from disagg.launch.delivery import ConfigReceiver, ConfigSender
from disagg.launch.ray_actor import config_on_node
from disagg.launch.ray_resources import check_fit, needs_of

POOL = {
    "tensor_parallel": 2,
    "devices": "cuda",
    "threads": 3,
    "nics": ["a", "b", "c", "d"],
    "address": "127.0.0.1:7000",
}


def test_a_worker_takes_rays_gpus_their_nics_and_its_nodes_address():
    pool = config_on_node(Loaded(config=Config(decode=POOL)), "decode", 5, "10.0.0.7", ["2", "3"]).config.decode
    assert needs_of(pool) == {"CPU": 6, "GPU": 2}
    assert (pool.devices, pool.nics, pool.address) == (("cuda:0", "cuda:1"), ("c", "d"), "10.0.0.7:7005")


def test_ranks_must_fit_on_one_node():
    config, nodes = Config(decode=POOL), [{"CPU": 8, "GPU": 3}, {"CPU": 8, "GPU": 1}]
    check_fit(config, {"prefill": 10, "decode": 1}, nodes)
    with pytest.raises(
        ConfigError, match=r"lacks GPU for 1 of 2 new decode .* 6 CPU and 2 GPU .* 8 CPU, 3 GPU; 8 CPU, 1 GPU"
    ):
        check_fit(config, {"prefill": 1, "decode": 2}, nodes)


def test_no_cluster_is_a_quick_error(tmp_path):
    result = run("up", write_config(tmp_path), "--ray", free_address())
    assert "no Ray cluster answers" in result.stderr or "`ray` extra" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_config_is_taken_only_from_one_who_has_the_public_key():
    config = b'{"token": "sesame"}'
    with contextlib.ExitStack() as stack:
        receiver = stack.enter_context(contextlib.closing(ConfigReceiver("127.0.0.1")))
        stranger = dataclasses.replace(receiver.recipient, public_key=zmq.curve_keypair()[0])
        stack.enter_context(contextlib.closing(ConfigSender(stranger, b"{}")))
        assert receiver.receive(0.2) is None
        stack.enter_context(contextlib.closing(ConfigSender(receiver.recipient, config)))
        assert receiver.receive(60) == config
