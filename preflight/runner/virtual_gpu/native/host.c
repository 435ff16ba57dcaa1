/* Ordinary RAM that is allocated and never written, which may be more than this machine has.
 *
 * Linux refuses a mapping that is larger than its RAM, and a fork of a process that has one, unless it is
 * MAP_NORESERVE. So what was refused is asked for again in that way.
 */
#include "device.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define STRIDE_BYTES ((size_t)256 << 20) /* malloc gives a block of this size a mapping of its own */
#define MOST_BYTES ((size_t)16 << 40)    /* a larger request is a mistake, on any machine */
#define LEAST_REMAPPED_BYTES ((size_t)4 << 20) /* a process may have only so many mappings */

extern void *__libc_malloc(size_t size);

static void *(*next_malloc)(size_t);
static void *(*next_calloc)(size_t, size_t);
static int (*next_posix_memalign)(void **, size_t, size_t);

/* Give back the whole pages inside a private anonymous block, which then read as zeros. With `is_for_good` they are
 * also taken out of Linux's accounts.
 */
void preflight_drop_pages(void *start, size_t size, int is_for_good) {
    uintptr_t page = (uintptr_t)getpagesize();
    uintptr_t first = ((uintptr_t)start + page - 1) / page * page, end = ((uintptr_t)start + size) / page * page;
    int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (is_for_good && size >= LEAST_REMAPPED_BYTES)
        mmap((void *)first, end - first, PROT_READ | PROT_WRITE, flags, -1, 0);
    else if (end > first)
        madvise((void *)first, end - first, MADV_DONTNEED);
}

void preflight_take_pages(volatile char *start, size_t size) {
    for (size_t at = 0, page = (size_t)getpagesize(); at < size; at += page) start[at] = start[at];
}

/* Returns whether the allocator behind ours is known. An old glibc's dlsym calls calloc, and does without. */
static int find_allocator(void) {
    static int is_searching;
    if (next_malloc) return 1;
    if (is_searching) return 0;
    is_searching = 1;
    next_calloc = dlsym(RTLD_NEXT, "calloc");
    next_posix_memalign = dlsym(RTLD_NEXT, "posix_memalign");
    next_malloc = dlsym(RTLD_NEXT, "malloc");
    return 1;
}

/* Only glibc's allocator is known to grow a block without copying it. */
static int may_grow_to(size_t size) { return size > STRIDE_BYTES && size <= MOST_BYTES && next_malloc == __libc_malloc; }

/* Grow a block of STRIDE_BYTES in strides, each of which Linux judges by itself. `free` takes it like any other. */
static void *grow(void *block, size_t size) {
    for (size_t held = STRIDE_BYTES; block && held < size;) {
        held = size - held > STRIDE_BYTES ? held + STRIDE_BYTES : size;
        void *grown = realloc(block, held);
        if (!grown) free(block);
        block = grown;
    }
    if (block) preflight_drop_pages(block, size, 1);
    return block;
}

void *malloc(size_t size) {
    if (!find_allocator()) return NULL;
    void *block = next_malloc(size);
    if (block || !may_grow_to(size)) return block;
    return grow(next_malloc(STRIDE_BYTES), size);
}

void *calloc(size_t count, size_t each) {
    if (!find_allocator()) return NULL;
    void *block = next_calloc(count, each);
    size_t size;
    if (block || __builtin_mul_overflow(count, each, &size) || !may_grow_to(size)) return block;
    return grow(next_calloc(1, STRIDE_BYTES), size);
}

/* A block that grows keeps its place within a page. */
int posix_memalign(void **block, size_t alignment, size_t size) {
    if (!find_allocator()) return ENOMEM;
    int error = next_posix_memalign(block, alignment, size);
    if (error != ENOMEM || !may_grow_to(size) || alignment > (size_t)getpagesize()) return error;
    if (next_posix_memalign(block, alignment, STRIDE_BYTES)) return ENOMEM;
    *block = grow(*block, size);
    return *block ? 0 : ENOMEM;
}

/* torch maps a checkpoint privately and for writing, which counts as RAM. */
void *mmap(void *start, size_t size, int protection, int flags, int file, off_t offset) {
    long mapped = syscall(SYS_mmap, start, size, (long)protection, (long)flags, (long)file, offset);
    if (mapped == -1 && errno == ENOMEM && file >= 0)
        mapped = syscall(SYS_mmap, start, size, (long)protection, (long)flags | MAP_NORESERVE, (long)file, offset);
    return (void *)mapped;
}

void *mmap64(void *start, size_t size, int protection, int flags, int file, off64_t offset)
    __attribute__((alias("mmap")));
