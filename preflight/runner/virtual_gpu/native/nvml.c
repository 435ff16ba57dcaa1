/* NVML, through which torch counts cards and loggers read their memory. This library is also linked as
 * libnvidia-ml.so.1, so the real one is never opened. A device's handle is its `struct card`.
 */
#include "device.h"

#include <stdio.h>
#include <string.h>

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

int nvmlDeviceGetHandleByUUID(const char *uuid, struct card **card) {
    const char *dash = strrchr(uuid, '-');
    unsigned index;
    if (!dash || sscanf(dash + 1, "%x", &index) != 1) return NVML_INVALID_ARGUMENT;
    return nvmlDeviceGetHandleByIndex_v2(index, card);
}

int nvmlDeviceGetIndex(const struct card *card, unsigned *index) {
    *index = card_index(card);
    return SUCCESS;
}

int nvmlDeviceGetMinorNumber(const struct card *card, unsigned *number) { return nvmlDeviceGetIndex(card, number); }

struct pci_info {
    char short_id[16];
    unsigned domain, bus, device, model, subsystem;
    char id[32];
};

int nvmlDeviceGetPciInfo_v3(const struct card *card, struct pci_info *info) {
    unsigned char bus = card_index(card);
    *info = (struct pci_info){.bus = bus};
    snprintf(info->short_id, sizeof info->short_id, "0000:%02X:00.0", bus);
    snprintf(info->id, sizeof info->id, "00000000:%02X:00.0", bus);
    return SUCCESS;
}

/* Every CPU is near every card. Callers pin themselves to the answer, and Linux ignores the CPUs that are not here. */
int nvmlDeviceGetCpuAffinity(const struct card *card, unsigned words, unsigned long *cpus) {
    (void)card;
    memset(cpus, 0, words * sizeof *cpus);
    size_t word_bits = 8 * sizeof *cpus, count = target_cpus();
    for (size_t cpu = 0; cpu < count && cpu < words * word_bits; cpu++) cpus[cpu / word_bits] |= 1UL << cpu % word_bits;
    return SUCCESS;
}

int nvmlDeviceGetCpuAffinityWithinScope(const struct card *card, unsigned words, unsigned long *cpus) {
    return nvmlDeviceGetCpuAffinity(card, words, cpus);
}

int nvmlDeviceGetMemoryAffinity(const struct card *card, unsigned words, unsigned long *nodes) {
    (void)card;
    for (unsigned word = 0; word < words; word++) nodes[word] = word == 0;
    return SUCCESS;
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

int nvmlSystemGetNVMLVersion(char *version, unsigned length) {
    snprintf(version, length, "13.595.00");
    return SUCCESS;
}
