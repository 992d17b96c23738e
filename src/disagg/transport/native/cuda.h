/* UCX's CUDA transports need the pool's context to be current on whichever thread calls them. Without it they pass
 * over cuda_ipc, or crash when a worker is armed. The driver is found at run time, so that building needs no CUDA. */
#pragma once
#include <stdbool.h>

/* Makes the device's primary context current until cuda_leave(). Both do nothing for device -1, the host. */
bool cuda_enter(int device);
void cuda_leave(int device);
