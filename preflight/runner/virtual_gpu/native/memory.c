/* Memory. The card's is only counted: its addresses are numbers that nothing is mapped at, so it costs no RAM.
 * Pinned and managed memory is mapped, because the host reads and writes it.
 */
#include "device.h"
#include "layouts.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Linux puts programs, heaps and mappings outside this range. */
#define FIRST_ADDRESS ((uintptr_t)0x100000000000)
#define LAST_ADDRESS ((uintptr_t)0x500000000000)
#define PAGE_BYTES ((size_t)2 << 20)
#define KEPT_UPLOAD_BYTES ((size_t)1 << 20)

enum kind { ORDINARY, PINNED, ON_CARD, MANAGED, REGISTERED, RESERVED }; /* the first four are cudaMemoryType's */

struct block {
    uintptr_t start;
    size_t size;
    enum kind kind;
    int device;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct block *blocks;
static size_t block_count, block_room;
static uintptr_t next_address = LAST_ADDRESS;
static int was_refused;

/* How many requests were granted although the card was full. The agent reads this. */
int preflight_overflows;

/* torch.tensor(..., device="cuda") uploads its values where the agent cannot see them, and the agent asks right after. */
static struct {
    uintptr_t start;
    size_t size;
    char bytes[KEPT_UPLOAD_BYTES];
} last_upload;

static int is_on_card(const void *pointer) {
    return (uintptr_t)pointer >= FIRST_ADDRESS && (uintptr_t)pointer < LAST_ADDRESS;
}

static size_t whole_pages(size_t size) { return (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES; }

/* The functions from here to `has_room` need the lock. */

static void *add_block(uintptr_t start, size_t size, enum kind kind) {
    if (block_count == block_room) {
        block_room = 2 * block_room + 256;
        blocks = realloc(blocks, block_room * sizeof *blocks);
        if (!blocks) abort();
    }
    blocks[block_count++] = (struct block){start, size, kind, current_device()};
    return (void *)start;
}

static struct block *block_at(const void *pointer) {
    for (size_t i = block_count; i--;)
        if ((uintptr_t)pointer - blocks[i].start < blocks[i].size) return &blocks[i];
    return NULL;
}

static struct block *block_within(uintptr_t start, uintptr_t end) {
    for (size_t i = 0; i < block_count; i++)
        if (blocks[i].start < end && start < blocks[i].start + blocks[i].size) return &blocks[i];
    return NULL;
}

/* Add a block at unused addresses, or return NULL. They fall, as the driver's do, because torch's allocator breaks ties
 * by address. At the bottom they start again from the top.
 */
static void *place_block(size_t size, enum kind kind) {
    size = whole_pages(size);
    for (int lap = 0; lap < 2; lap++, next_address = LAST_ADDRESS) {
        while (size <= next_address - FIRST_ADDRESS) {
            struct block *in_the_way = block_within(next_address - size, next_address);
            if (!in_the_way) return add_block(next_address -= size, size, kind);
            next_address = in_the_way->start;
        }
    }
    return NULL;
}

/* After a refusal torch frees its cache and asks again. Refusing twice would end the run, so the second request is
 * granted and counted. What the card then holds is what the job needs.
 */
static int has_room(const struct card *card, size_t size) {
    if (card->taken + card->used + size <= card->total) return 1;
    if (was_refused) return ++preflight_overflows;
    was_refused = 1;
    return 0;
}

static int allocate_on_card(void **pointer, size_t size) {
    struct card *card = visible_card(current_device());
    if (!card) return NO_DEVICE;
    *pointer = NULL;
    if (!size) return SUCCESS;
    if (size > LAST_ADDRESS - FIRST_ADDRESS) return OUT_OF_MEMORY;
    size = whole_pages(size);
    pthread_mutex_lock(&lock);
    if (has_room(card, size)) *pointer = place_block(size, ON_CARD);
    if (*pointer) card->used += size;
    pthread_mutex_unlock(&lock);
    return *pointer ? SUCCESS : OUT_OF_MEMORY;
}

static int allocate_on_host(void **pointer, size_t size, enum kind kind) {
    *pointer = NULL;
    if (!size) return SUCCESS;
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    pthread_mutex_lock(&lock);
    *pointer = add_block((uintptr_t)start, size, kind);
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

int cudaFree(void *pointer) {
    pthread_mutex_lock(&lock);
    struct block *block = block_at(pointer);
    if (block) {
        if (block->kind == ON_CARD) visible_card(block->device)->used -= block->size;
        if (block->kind == PINNED || block->kind == MANAGED) munmap((void *)block->start, block->size);
        *block = blocks[--block_count];
    }
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

int cudaMalloc(void **pointer, size_t size) {
    int status = allocate_on_card(pointer, size);
    if (status == SUCCESS) was_refused = 0;
    return status;
}

int cudaMallocManaged(void **pointer, size_t size) { return allocate_on_host(pointer, size, MANAGED); }
int cudaMallocHost(void **pointer, size_t size) { return allocate_on_host(pointer, size, PINNED); }
int cudaHostAlloc(void **pointer, size_t size) { return allocate_on_host(pointer, size, PINNED); }
int cudaFreeHost(void *pointer) { return cudaFree(pointer); }
int cudaHostUnregister(void *pointer) { return cudaFree(pointer); }

int cudaHostRegister(void *pointer, size_t size) {
    pthread_mutex_lock(&lock);
    add_block((uintptr_t)pointer, size, REGISTERED);
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

/* `expandable_segments` reserves addresses, creates pieces, and maps them. A retry is over once they are mapped. */

int cuMemAddressReserve(void **pointer, size_t size) {
    pthread_mutex_lock(&lock);
    *pointer = place_block(size, RESERVED);
    pthread_mutex_unlock(&lock);
    return *pointer ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemCreate(void **piece, size_t size) { return allocate_on_card(piece, size); }
int cuMemRelease(void *piece) { return cudaFree(piece); }

int cuMemMap(void) {
    was_refused = 0;
    return SUCCESS;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    struct card *card = visible_card(current_device());
    if (!card) return NO_DEVICE;
    size_t held = card->taken + card->used;
    *free_bytes = held < card->total ? card->total - held : 0;
    *total = card->total;
    return SUCCESS;
}

int cuMemGetInfo_v2(size_t *free_bytes, size_t *total) { return cudaMemGetInfo(free_bytes, total); }

int cudaPointerGetAttributes(struct pointer_attributes *attributes, void *pointer) {
    pthread_mutex_lock(&lock);
    struct block *block = block_at(pointer);
    *attributes = (struct pointer_attributes){ORDINARY, block ? block->device : current_device(), NULL, pointer};
    if (block) attributes->type = block->kind == REGISTERED ? PINNED : block->kind;
    pthread_mutex_unlock(&lock);
    if (is_on_card(pointer)) attributes->type = ON_CARD, attributes->hostPointer = NULL;
    if (attributes->type != ORDINARY) attributes->devicePointer = pointer;
    return SUCCESS;
}

int cudaHostGetDevicePointer(void **on_card, void *pointer) {
    *on_card = pointer;
    return SUCCESS;
}

/* Triton asks for the device pointer (3) of each argument. */
int cuPointerGetAttribute(void **value, int which, void *pointer) {
    return which == 3 ? cudaHostGetDevicePointer(value, pointer) : unanswered("cuPointerGetAttribute");
}

/* A download writes zeros, so that its target takes RAM as it would. Pinned memory is counted whole anyway. */
static void download(void *target, size_t size) {
    if (size <= KEPT_UPLOAD_BYTES || !block_at(target)) memset(target, 0, size);
}

/* A large upload never reads its source, so mapped weights stay on disk. */
static void upload(void *target, const void *source, size_t size) {
    last_upload.start = (uintptr_t)target;
    last_upload.size = size <= KEPT_UPLOAD_BYTES ? size : 0;
    memcpy(last_upload.bytes, source, last_upload.size);
}

int cudaMemcpy(void *target, const void *source, size_t size) {
    if (!size || (is_on_card(target) && is_on_card(source))) return SUCCESS;
    pthread_mutex_lock(&lock);
    if (is_on_card(target))
        upload(target, source, size);
    else if (is_on_card(source))
        download(target, size);
    else
        memmove(target, source, size);
    pthread_mutex_unlock(&lock);
    return SUCCESS;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size) { return cudaMemcpy(target, source, size); }

/* Copy the last upload to `target` if it is the one at `source`. Returns whether it was. */
int preflight_take_upload(void *target, const void *source, size_t size) {
    pthread_mutex_lock(&lock);
    int is_kept = (uintptr_t)source == last_upload.start && size == last_upload.size;
    if (is_kept) memcpy(target, last_upload.bytes, size);
    pthread_mutex_unlock(&lock);
    return is_kept;
}

/* The pinned and managed bytes that a real run holds in RAM, and this one has never touched. */
size_t preflight_untouched_host_bytes(void) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), untouched = 0;
    pthread_mutex_lock(&lock);
    for (struct block *block = blocks; block < blocks + block_count; block++) {
        size_t pages = (block->size + page - 1) / page;
        unsigned char *resident = block->kind == ON_CARD ? NULL : malloc(pages);
        if (resident && !mincore((void *)block->start, block->size, resident))
            for (size_t i = 0; i < pages; i++) untouched += resident[i] & 1 ? 0 : page;
        free(resident);
    }
    pthread_mutex_unlock(&lock);
    return untouched;
}
