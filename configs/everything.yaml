# Every layout feature at once, on a tiny hybrid (MLA and KDA) model WITH RANDOM WEIGHTS.
# Try `disagg explain configs/everything.yaml --tokens 97 --cached 48`, then `disagg verify configs/everything.yaml`.

model:
  name: random:kimi_linear

prefill:
  tensor_parallel: 2 # two rank processes; decode has one
  block_size: 16
  chunk_tokens: 32 # also how often recurrent state is checkpointed for the prefix cache
  cache_size: 64MiB # for each rank

decode:
  block_size: 24
  cache_size: 64MiB
  speculative:
    method: ngram
    tokens: 3 # drafts in a step
