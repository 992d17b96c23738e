#include "cuda.h"

#include <dlfcn.h>
#include <stddef.h>

static void *driver(const char *name) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD); /* torch has loaded and initialised it */
    return library ? dlsym(library, name) : NULL;
}

bool cuda_enter(int device) {
    if (device < 0) return true;
    int (*get)(int *, int) = driver("cuDeviceGet"), (*retain)(void **, int) = driver("cuDevicePrimaryCtxRetain");
    int (*push)(void *) = driver("cuCtxPushCurrent_v2");
    int handle;
    void *context; /* never released: the process keeps it for as long as it has tensors */
    return get && retain && push && !get(&handle, device) && !retain(&context, handle) && !push(context);
}

void cuda_leave(int device) {
    int (*pop)(void **) = device < 0 ? NULL : driver("cuCtxPopCurrent_v2");
    void *context;
    if (pop) pop(&context);
}
