/* A libnvidia-ml.so.1 whose answers come from the environment; nvml.py writes the variables.
 *
 * NVML_STUB_<device>_<key> wins over NVML_STUB_<key>. A key that is not set is "not supported". A value is the
 * answer (numbers split by blanks, or text), or a fault: "!<NVML error code>", "!hang" or "!crash".
 * As in drivers before R535, nvmlDeviceGetCurrentClocksEventReasons does not exist.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, BAD_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, MOST_NUMBERS = 64 };

typedef unsigned long long u64;
typedef uintptr_t device; /* 0 is the system, GPU n is n + 1, and its MIG instance m is 1000 * (n + 1) + m */
struct memory_v2 { unsigned version; u64 total, reserved, free, used; };
struct process { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; };
struct fabric { char cluster[16]; unsigned status, clique; unsigned char state; };

static int hanging;
static u64 n[MOST_NUMBERS]; /* the numbers of the last answer */
static unsigned count;

/* A real driver's clean-up waits for the call that hangs. */
__attribute__((destructor)) static void clean_up(void) { while (hanging) pause(); }

static int look_up(device d, const char *key, const char **value) {
    char name[96];
    if (d >= 1000) snprintf(name, sizeof name, "NVML_STUB_%d_mig%d_%s", (int)d / 1000 - 1, (int)d % 1000, key);
    else snprintf(name, sizeof name, "NVML_STUB_%d_%s", (int)d - 1, key);
    *value = getenv(name);
    snprintf(name, sizeof name, "NVML_STUB_%s", key);
    if (!*value) *value = getenv(name);
    if (!*value) return NOT_SUPPORTED;
    if (!strcmp(*value, "!crash")) raise(SIGSEGV);
    if (!strcmp(*value, "!hang")) for (hanging = 1;;) pause();
    return **value == '!' ? atoi(*value + 1) : OK;
}

static int text(device d, const char *key, char *out, unsigned size) {
    const char *value;
    int error = look_up(d, key, &value);
    if (!error) snprintf(out, size, "%s", value);
    return error;
}

static int numbers(device d, const char *key) {
    const char *value;
    char *end;
    int error = look_up(d, key, &value);
    memset(n, 0, sizeof n);
    for (count = 0; !error && count < MOST_NUMBERS; count++, value = end) {
        n[count] = strtoull(value, &end, 0);
        if (end == value) break;
    }
    return error;
}

#define ANSWER(d, key, ...) { int error = numbers(d, key); if (error) return error; __VA_ARGS__; return OK; }
#define NUMBER(function, key) int function(device d, unsigned *out) ANSWER(d, key, *out = n[0])

int nvmlInitWithFlags(unsigned flags) ANSWER(0, "init")
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return "stub error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { return text(0, "driver", out, size); }
int nvmlSystemGetCudaDriverVersion(int *out) ANSWER(0, "cuda", *out = n[0])
int nvmlSystemGetCudaDriverVersion_v2(int *out) ANSWER(0, "libcuda", *out = n[0])
int nvmlDeviceGetCount_v2(unsigned *out) ANSWER(0, "count", *out = n[0])
int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *out) ANSWER(index + 1, "handle", *out = index + 1)
int nvmlDeviceGetName(device d, char *out, unsigned size) { return text(d, "name", out, size); }
int nvmlDeviceGetUUID(device d, char *out, unsigned size) { return text(d, "uuid", out, size); }
int nvmlDeviceGetCudaComputeCapability(device d, int *major, int *minor)
    ANSWER(d, "capability", *major = n[0], *minor = n[1])

/* memory: total, reserved and used */
int nvmlDeviceGetMemoryInfo(device d, u64 *out)
    ANSWER(d, "memory", out[0] = n[0], out[1] = n[0] - n[1] - n[2], out[2] = n[1] + n[2])
int nvmlDeviceGetMemoryInfo_v2(device d, struct memory_v2 *out) {
    int refused = numbers(d, "memory_v2");
    if (refused) return refused;
    ANSWER(d, "memory", *out = (struct memory_v2){out->version, n[0], n[1], n[0] - n[1] - n[2], n[2]})
}

/* mig: the number of instances; setting it turns MIG on */
int nvmlDeviceGetMigMode(device d, unsigned *current, unsigned *pending) ANSWER(d, "mig", *current = *pending = 1)
int nvmlDeviceGetMaxMigDeviceCount(device d, unsigned *out) ANSWER(d, "mig", *out = 7)
int nvmlDeviceGetMigDeviceHandleByIndex(device d, unsigned index, device *out)
    ANSWER(d, "mig", if (index >= n[0]) return NOT_FOUND; *out = 1000 * d + index)

NUMBER(nvmlDeviceGetComputeMode, "compute_mode")
NUMBER(nvmlDeviceGetRetiredPagesPendingStatus, "retired_pending")
NUMBER(nvmlDeviceGetMaxPcieLinkGeneration, "pcie_generation")
NUMBER(nvmlDeviceGetCurrPcieLinkWidth, "pcie_width")
NUMBER(nvmlDeviceGetMaxPcieLinkWidth, "pcie_max_width")
int nvmlDeviceGetCurrentClocksThrottleReasons(device d, u64 *out) ANSWER(d, "throttle", *out = n[0])
int nvmlDeviceGetTotalEccErrors(device d, int uncorrected, int lifetime, u64 *out)
    ANSWER(d, !uncorrected ? "ecc_corrected" : lifetime ? "ecc_lifetime" : "ecc", *out = n[0])

/* remap: pending and failed */
int nvmlDeviceGetRemappedRows(device d, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed)
    ANSWER(d, "remap", *corrected = *uncorrected = 0, *pending = n[0], *failed = n[1])

/* nvlinks: active and in all */
int nvmlDeviceGetNvLinkState(device d, unsigned link, unsigned *active)
    ANSWER(d, "nvlinks", if (link >= n[1]) return BAD_ARGUMENT; *active = link < n[0])
int nvmlDeviceGetP2PStatus(device d, device peer, int capability, unsigned *status) ANSWER(d, "p2p", *status = n[0])

/* fabric: state and status */
int nvmlDeviceGetGpuFabricInfo(device d, struct fabric *out) ANSWER(d, "fabric", out->state = n[0], out->status = n[1])

/* processes: pairs of a pid and its bytes */
int nvmlDeviceGetComputeRunningProcesses_v3(device d, unsigned *room, struct process *out) ANSWER(d, "processes",
    unsigned offered = *room;
    *room = count / 2;
    if (offered < *room) return TOO_SMALL;
    for (unsigned i = 0; i < *room; i++) out[i] = (struct process){n[2 * i], n[2 * i + 1]})
