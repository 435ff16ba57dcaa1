/* The calls of the runtime, the driver and cuBLAS that need more than a stub, apart from cards and memory. */
#include "device.h"
#include "layouts.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

static void *capturing_stream; /* the one that a CUDA graph is being recorded from */
static unsigned long long capture_id;

void *new_handle(void) {
    static uintptr_t last = 0x1000;
    return (void *)__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
}

/* The agent reads this, to learn of the kernels that are launched outside torch's operators. */
unsigned preflight_launches;

int count_launch(void) {
    __atomic_add_fetch(&preflight_launches, 1, __ATOMIC_RELAXED);
    return SUCCESS;
}

int cudaRuntimeGetVersion(int *version) {
    *version = runtime_major() * 1000 + (runtime_major() == 13 ? 0 : 80);
    return SUCCESS;
}

/* In NVIDIA's words where a real card would give the same error, because scripts and `explain` look for them. */
const char *cudaGetErrorString(int code) {
    switch (code) {
    case SUCCESS: return "no error";
    case OUT_OF_MEMORY: return "out of memory";
    case NO_DEVICE: return "no CUDA-capable device is detected";
    case INVALID_DEVICE: return "invalid device ordinal";
    default: return "not supported by preflight's virtual GPU";
    }
}

const char *cudaGetErrorName(int code) { return cudaGetErrorString(code); }

int cuGetErrorString(int code, const char **text) {
    *text = cudaGetErrorString(code);
    return SUCCESS;
}

int cuGetErrorName(int code, const char **text) { return cuGetErrorString(code, text); }

/* The driver's functions by name. Callers leave out the `_v2` of the ones that have it. */
int cuGetProcAddress(const char *name, void **function) {
    char newer[128];
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(RTLD_DEFAULT, newer);
    if (!*function) *function = dlsym(RTLD_DEFAULT, name);
    return SUCCESS;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *is_missing) {
    (void)version, (void)flags;
    cuGetProcAddress(name, function);
    if (is_missing) *is_missing = !*function;
    return SUCCESS;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, uint64_t flags, int *is_missing) {
    return cuGetProcAddress_v2(name, function, version, flags, is_missing);
}

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *is_missing) {
    return cuGetProcAddress_v2(name, function, 0, flags, is_missing);
}

/* The capabilities that torch has code for, as 86 for 8.6, rising and ended by 0. The agent fills this. */
int preflight_built_for[32];

/* A card runs the newest code that is not newer than itself. If there is none, another check says so. */
static int code_version(const struct card *card) {
    int own = 10 * card->major + card->minor, version = preflight_built_for[0];
    for (size_t i = 0; i < COUNT(preflight_built_for) && preflight_built_for[i]; i++)
        if (preflight_built_for[i] <= own) version = preflight_built_for[i];
    return version ? version : own;
}

/* CUB picks its algorithms, and so the size of their scratch memory, by a kernel's PTX version. It refuses one that
 * it was not built for.
 */
int cudaFuncGetAttributes(struct function_attributes *attributes) {
    struct card *card = visible_card(current_device());
    if (!card) return NO_DEVICE;
    int version = code_version(card);
    *attributes = (struct function_attributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version,
        .maxDynamicSharedSizeBytes = 48 << 10,
    };
    return SUCCESS;
}

int cuFuncGetAttribute(int *value, int which) {
    enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
    *value = 0;
    if (which == MAX_THREADS_PER_BLOCK) *value = 1024;
    if (which == NUM_REGS) *value = 32;
    return SUCCESS;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    if (least) *least = 0;
    if (greatest) *greatest = -5;
    return SUCCESS;
}

int cudaStreamBeginCapture(void *stream) {
    capturing_stream = stream;
    capture_id++;
    return SUCCESS;
}

int cudaStreamEndCapture(void *stream, void **graph) {
    (void)stream;
    capturing_stream = NULL;
    *graph = new_handle();
    return SUCCESS;
}

int cudaStreamIsCapturing(void *stream, int *is_capturing) {
    *is_capturing = stream && stream == capturing_stream;
    return SUCCESS;
}

/* The later arguments differ between versions, and matter only to code that edits the graph. */
int cudaStreamGetCaptureInfo(void *stream, int *is_capturing, unsigned long long *id, void **graph) {
    if (id) *id = capture_id;
    if (graph) *graph = stream;
    return cudaStreamIsCapturing(stream, is_capturing);
}

int cudaStreamGetCaptureInfo_v2(void *, int *, unsigned long long *, void **)
    __attribute__((alias("cudaStreamGetCaptureInfo")));
int cudaStreamGetCaptureInfo_v3(void *, int *, unsigned long long *, void **)
    __attribute__((alias("cudaStreamGetCaptureInfo")));

/* Nothing is ever queued, so a callback is due at once. */
int cudaLaunchHostFunc(void *stream, void (*callback)(void *), void *data) {
    (void)stream;
    callback(data);
    return SUCCESS;
}

int cudaStreamAddCallback(void *stream, void (*callback)(void *, int, void *), void *data) {
    callback(stream, SUCCESS, data);
    return SUCCESS;
}

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, struct matmul_heuristic *results, int *count) {
    (void)handle, (void)operation, (void)a, (void)b, (void)c, (void)d, (void)preference, (void)wanted;
    memset(results, 0, sizeof *results);
    *count = 1;
    return SUCCESS;
}
