/* The virtual GPU: answers the calls that torch makes to CUDA and its libraries, and runs no kernel.
 *
 * It is preloaded, so its functions take the place of NVIDIA's, and its soname takes the place of the driver.
 * NVIDIA's headers are not needed to build it: enums are ints, handles are pointers, and layouts.h has the offsets.
 */
#ifndef PREFLIGHT_DEVICE_H
#define PREFLIGHT_DEVICE_H

#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

#define INTERNAL __attribute__((visibility("hidden")))
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* The runtime and the driver agree on these codes. */
enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_SUPPORTED = 801 };

enum { MOST_CARDS = 64, DRIVER_CUDA_VERSION = 13020 };

struct card {
    char name[96];
    size_t total; /* what CUDA sees */
    size_t taken; /* by the context and by other processes */
    size_t others; /* by other processes alone */
    size_t used;  /* by this process's allocations */
    int major, minor, multiprocessors;
};

/* cards.c */
INTERNAL int card_count(void);
INTERNAL struct card *card_at(int index);       /* as NVML counts; NULL if there is none */
INTERNAL struct card *visible_card(int ordinal); /* as CUDA counts; NULL if there is none */
INTERNAL int card_index(const struct card *card);
INTERNAL int current_device(void);
INTERNAL int runtime_major(void);

/* cpus.c */
INTERNAL int target_cpus(void);

/* runtime.c */
INTERNAL void *new_handle(void);
INTERNAL int count_launch(void);

/* faults.c */
INTERNAL int unanswered(const char *call);
INTERNAL void watch_for_crashes(void);

#endif
