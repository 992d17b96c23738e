import multiprocessing

# Children are forked from one process that has imported torch, so that a test can afford many.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "pytest", "disagg.transfer.agent"])
