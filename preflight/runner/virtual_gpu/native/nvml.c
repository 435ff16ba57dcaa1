/* NVML, through which torch counts cards and loggers read their memory. This library is also linked as
 * libnvidia-ml.so.1, so the real one is never opened. A device's handle is its `struct card`.
 */
#include "device.h"

#include <stdio.h>

enum { NVML_INVALID_ARGUMENT = 2 };

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = card_count();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **card) {
    *card = card_at((int)index);
    return *card ? SUCCESS : NVML_INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, struct card **card) {
    unsigned bus = 0;
    sscanf(id, "%*x:%x", &bus);
    return nvmlDeviceGetHandleByIndex_v2(bus, card);
}

int nvmlDeviceGetName(const struct card *card, char *name, unsigned length) {
    snprintf(name, length, "%s", card->name);
    return SUCCESS;
}

int nvmlDeviceGetUUID(const struct card *card, char *uuid, unsigned length) {
    snprintf(uuid, length, "GPU-00000000-0000-0000-0000-%012x", card_index(card));
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(const struct card *card, int *major, int *minor) {
    *major = card->major;
    *minor = card->minor;
    return SUCCESS;
}

/* nvmlMemory_t is total, free and used. What a context would take is not in use until the process allocates. */
int nvmlDeviceGetMemoryInfo(const struct card *card, unsigned long long memory[3]) {
    size_t held = card->used ? card->taken + card->used : card->others;
    memory[0] = card->total;
    memory[2] = held < card->total ? held : card->total;
    memory[1] = memory[0] - memory[2];
    return SUCCESS;
}

/* nvmlMemory_v2_t is a version, total, reserved, free and used. */
int nvmlDeviceGetMemoryInfo_v2(const struct card *card, unsigned long long memory[5]) {
    nvmlDeviceGetMemoryInfo(card, memory + 2);
    memory[1] = memory[2];
    memory[2] = 0;
    return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
    snprintf(version, length, "595.00");
    return SUCCESS;
}
