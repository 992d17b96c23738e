"""`disagg verify --chaos`: a real cluster under load, while its processes are killed, paused and restarted."""
