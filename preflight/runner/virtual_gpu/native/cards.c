/* The cards: which there are, which of them this process sees, and their properties. */
#include "device.h"
#include "layouts.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct card cards[MOST_CARDS];
static int cards_read;
static struct card *visible[MOST_CARDS];
static int visible_count;
static __thread int current;

/* PREFLIGHT_GPUS holds `total,taken,others,major.minor,multiprocessors,name;` for each card. */
static void read_cards(void) {
    const char *text = getenv("PREFLIGHT_GPUS");
    while (text && cards_read < MOST_CARDS) {
        struct card *card = &cards[cards_read];
        int length = 0;
        sscanf(text, "%zu,%zu,%zu,%d.%d,%d,%95[^;];%n", &card->total, &card->taken, &card->others, &card->major,
               &card->minor, &card->multiprocessors, card->name, &length);
        if (!length) return;
        text += length;
        cards_read++;
    }
}

int card_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_cards);
    return cards_read;
}

struct card *card_at(int index) { return index >= 0 && index < card_count() ? &cards[index] : NULL; }

int card_index(const struct card *card) { return (int)(card - cards); }

static int is_loaded(const char *soname) { return dlopen(soname, RTLD_LAZY | RTLD_NOLOAD) != NULL; }

/* CUDA 11 has other layouts under the same names. */
int runtime_major(void) {
    if (is_loaded("libcudart.so.13")) return 13;
    return is_loaded("libcudart.so.11.0") && !is_loaded("libcudart.so.12") ? 11 : 12;
}

/* As the driver does, stop at the first entry of CUDA_VISIBLE_DEVICES that names no card. A UUID names the next one. */
static void choose_visible(void) {
    const char *text = getenv("CUDA_VISIBLE_DEVICES");
    watch_for_crashes();
    while (visible_count < card_count()) {
        int index = visible_count;
        int is_uuid = text && (!strncmp(text, "GPU-", 4) || !strncmp(text, "MIG-", 4));
        if (text && !is_uuid && sscanf(text, "%d", &index) != 1) return;
        if (!card_at(index)) return;
        visible[visible_count++] = card_at(index);
        if (!text) continue;
        text = strchr(text, ',');
        if (!text++) return;
    }
}

static int count_visible(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, choose_visible);
    return visible_count;
}

struct card *visible_card(int ordinal) { return ordinal >= 0 && ordinal < count_visible() ? visible[ordinal] : NULL; }

int current_device(void) { return current; }

/* The most shared memory that a block may ask for, from the CUDA programming guide's table of capabilities. */
static int shared_memory(const struct card *card) {
    if (card->major < 7) return 48 << 10;
    if (card->major == 7) return (card->minor == 5 ? 64 : 96) << 10;
    if (card->major == 8) return (card->minor == 0 || card->minor == 7 ? 163 : 99) << 10;
    return (card->major < 12 ? 227 : 99) << 10;
}

static int resident_threads(const struct card *card) {
    if (card->major == 7 && card->minor == 5) return 1024;
    return (card->major == 8 && card->minor > 0) || card->major > 10 ? 1536 : 2048;
}

/* The runtime and the driver number their attributes alike. Any that is not listed is 0. */
static int attribute(const struct card *card, int which) {
    switch (which) {
    case 1: case 2: case 3: return 1024;      /* threads in a block, and along x and y */
    case 4: return 64;                        /* threads along z */
    case 5: return INT32_MAX;                 /* blocks along x */
    case 6: case 7: return 65535;             /* blocks along y and z */
    case 8: return 48 << 10;                  /* a block's shared memory without asking */
    case 10: return 32;                       /* warp size */
    case 12: case 82: return 65536;           /* registers */
    case 13: case 36: return 1500000;         /* clocks, in kHz */
    case 16: return card->multiprocessors;
    case 37: return 5120;                     /* memory bus width */
    case 38: return 50 << 20;                 /* L2 cache */
    case 39: return resident_threads(card);
    case 41: case 83: case 89: case 95: case 102: return 1; /* unified, managed and mapped memory; cooperative launch */
    case 75: return card->major;
    case 76: return card->minor;
    case 81: return shared_memory(card) + (card->major >= 8 ? 1024 : 0);
    case 97: return shared_memory(card);
    case 106: return resident_threads(card) / 64; /* resident blocks */
    default: return 0;
    }
}

int cudaDeviceGetAttribute(int *value, int which, int device) {
    struct card *card = visible_card(device);
    if (!card) return INVALID_DEVICE;
    *value = attribute(card, which);
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int which, int device) { return cudaDeviceGetAttribute(value, which, device); }

static int fill_properties(char *properties, int device, int is_13) {
    struct card *card = visible_card(device);
    if (!card) return INVALID_DEVICE;
    memset(properties, 0, is_13 ? PROPERTIES_BYTES_13 : PROPERTIES_BYTES_12);
    strcpy(properties, card->name);
    properties[PROPERTIES_UUID_OFFSET + 15] = (char)card_index(card);
    *(size_t *)(properties + PROPERTIES_MEMORY_OFFSET) = card->total;
#define FILL(name, type, in_12, in_13, which) *(type *)(properties + (is_13 ? in_13 : in_12)) = attribute(card, which);
    PROPERTIES(FILL)
    return SUCCESS;
}

int cudaGetDeviceProperties(char *properties, int device) { return fill_properties(properties, device, 1); }

int cudaGetDeviceProperties_v2(char *properties, int device) { return fill_properties(properties, device, 0); }

int cudaGetDeviceCount(int *count) {
    *count = runtime_major() < 12 ? 0 : count_visible();
    return *count ? SUCCESS : NO_DEVICE;
}

int cuDeviceGetCount(int *count) {
    *count = count_visible();
    return SUCCESS;
}

int cudaSetDevice(int device) {
    if (!visible_card(device)) return INVALID_DEVICE;
    current = device;
    return SUCCESS;
}

int cudaGetDevice(int *device) {
    *device = current;
    return SUCCESS;
}

int cuCtxGetDevice(int *device) { return cudaGetDevice(device); }

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return visible_card(ordinal) ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetName(char *name, int length, int device) {
    if (!visible_card(device)) return INVALID_DEVICE;
    snprintf(name, length, "%s", visible_card(device)->name);
    return SUCCESS;
}

int cuDeviceComputeCapability(int *major, int *minor, int device) {
    cudaDeviceGetAttribute(major, 75, device);
    return cudaDeviceGetAttribute(minor, 76, device);
}

int cudaDeviceGetPCIBusId(char *id, int length, int device) {
    if (!visible_card(device)) return INVALID_DEVICE;
    snprintf(id, length, "0000:%02X:00.0", card_index(visible_card(device)));
    return SUCCESS;
}
