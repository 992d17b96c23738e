# Requires TCP, as between two machines, and fails a request rather than fall back.

transfer:
  path: tcp
  message_size: 1MiB # larger messages cost less each; smaller ones start sooner and cancel sooner
  in_flight: 8 # raise it until message_size x in_flight covers the link's bandwidth-delay product
  stall_timeout: 20s # a silent peer is given up after this; a long prefill is not silence
  queue_timeout: 2m # the longest that a request waits for a prefill worker
  on_failure: fail
