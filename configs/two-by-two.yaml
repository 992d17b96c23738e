# Two workers in each pool. Any prefill worker can hand off to any decode worker.

prefill:
  workers: 2
  cache_size: 256MiB # it holds a prompt only until the handoff is sealed
decode:
  workers: 2
  cache_size: 1GiB # it holds every running request, and preempts the youngest when it is full

routing:
  policy: least_loaded
  local_prefill_tokens: 8 # shorter prompts are not worth a handoff
