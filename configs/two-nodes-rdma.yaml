# Prefill on one GPU machine and decode on another, over InfiniBand or RoCE. THIS FILE HAS NEVER RUN ON A GPU OR RDMA.
# Put in your own host names and NICs, copy this file to both, and run:
#
#   on front:  disagg coordinator FILE;  disagg decode FILE;  disagg gateway FILE
#   on back:   disagg prefill FILE
#
# Give every process the same DISAGG_TOKEN, and the gateway a DISAGG_API_KEY. UCX traffic is not encrypted, so use a
# network that you trust.

model:
  name: Qwen/Qwen3-32B
  dtype: bfloat16

coordinator:
  address: front.example:50051
gateway:
  address: front.example:8000

prefill: &pool
  engine: vllm
  tensor_parallel: 4
  devices: [cuda:0, cuda:1, cuda:2, cuda:3]
  nics: [mlx5_0:1, mlx5_1:1, mlx5_2:1, mlx5_3:1] # for each rank, the one nearest its GPU: see `nvidia-smi topo -m`
  cache_size: 48GiB
  chunk_tokens: 8192
  address: 0.0.0.0:0 # where it listens
  advertise: back.example # where the others reach it

decode:
  <<: *pool
  advertise: front.example

transfer:
  path: rdma
  ucx_library: system # the wheel's has no InfiniBand modules; a prefix such as /opt/hpcx/ucx will do too
  ucx:
    IB_GID_INDEX: 3 # for RoCE v2; leave it out on InfiniBand
  message_size: 8MiB
  in_flight: 8
  staging_size: 512MiB
