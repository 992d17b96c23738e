# A hybrid model: each handoff carries MLA latents and a KDA replay seed (the state and the conv window).
# THE WEIGHTS ARE RANDOM. The first run makes this tiny seeded checkpoint under ~/.cache/disagg; its text is noise.
# Try `disagg verify configs/kimi-linear.yaml`. For a trained model, give its name or folder instead.

model:
  name: random:kimi_linear

prefill:
  cache_size: 64MiB
  chunk_tokens: 64
decode:
  cache_size: 64MiB
  max_requests: 32 # one state slot for each
