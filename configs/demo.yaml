# The defaults on whichever ports are free, which `disagg up` prints. scripts/demo uses it.

coordinator:
  address: 127.0.0.1:0
gateway:
  address: 127.0.0.1:0
