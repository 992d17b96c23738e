# One prefill and one decode worker on this machine. These are the defaults, so `disagg up` alone does the same.
# docs/configuration.md lists every key.

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct # a Hugging Face name or a checkpoint folder
  dtype: float32

coordinator:
  address: 127.0.0.1:50051
gateway:
  address: 127.0.0.1:8000 # the OpenAI API is at /v1

prefill:
  workers: 1
  block_size: 16 # tokens
  cache_size: 512MiB # for each worker
  chunk_tokens: 512 # a chunk's blocks travel while the next is computed

decode:
  workers: 1
  block_size: 16 # need not equal prefill's
  cache_size: 512MiB

transfer:
  path: auto # shared memory on one machine, TCP between two
  checksum: true
  on_failure: recompute # if prefill is lost, decode computes the prompt and the reply says so
