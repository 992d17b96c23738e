# Prefill on one machine and the rest on another. Put in your own host names, copy this file to both, and run:
#
#   on front:  disagg coordinator FILE;  disagg decode FILE;  disagg gateway FILE
#   on back:   disagg prefill FILE
#
# Give every process the same DISAGG_TOKEN, and the gateway a DISAGG_API_KEY. UCX traffic is not encrypted, so use a
# network that you trust.

coordinator:
  address: front.example:50051
gateway:
  address: front.example:8000

# A worker listens on its address, and the others reach it there. Port 0 is any free port.
prefill:
  address: back.example:0
decode:
  address: front.example:0
