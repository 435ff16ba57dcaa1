/* Large files that are opened for update. Most are only read, as datasets are, so the copy waits for the first write.
 *
 * The real file is opened to read, with a flag that marks the descriptor. A write to it fails in the kernel, and is
 * repeated on a copy. Likewise a shared mapping is made read-only, and a fault in it has the copy mapped in its place.
 */
#include "fence.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#define MOST_COPIED_BYTES (32L << 20)
#define MARK O_DSYNC /* it means nothing to a reader */

struct mapping {
    unsigned long start, end, offset, inode;
    bool is_writable, is_shared;
    char line[PATH_BYTES + 128], *path;
};

struct signal_action programs_fault_action;
bool handles_faults;

/* Returns a marked descriptor, or a negative number if the file is to be copied now. */
long open_without_copy(const struct place *place, int flags) {
    struct stat status;
    if ((flags & (O_ACCMODE | O_TRUNC | O_EXCL)) != O_RDWR || place->in_scratch || !place->area->mirror) return -1;
    if (sys(newfstatat, AT_FDCWD, place->actual, &status, 0) || status.st_size <= MOST_COPIED_BYTES) return -1;
    if (!S_ISREG(status.st_mode) || strcmp(place->actual, place->path)) return -1;
    if (sys(faccessat, AT_FDCWD, place->actual, W_OK) || !trap_updates()) return -1;
    return sys(openat, AT_FDCWD, place->actual, (flags & ~WRITE_FLAGS) | MARK);
}

static bool is_marked(long flags) { return flags >= 0 && (flags & (O_ACCMODE | MARK)) == MARK; }

static long switch_to_copy(int descriptor, int flags) {
    struct place place;
    char path[PATH_BYTES];
    long result = descriptor_path(descriptor, path);
    if (result >= 0) result = locate(AT_FDCWD, path, false, &place);
    if (!result) result = claim(&place, NEED_CONTENT);
    if (result) return result;
    long copy = sys(openat, AT_FDCWD, place.actual, (flags & ~MARK) | O_RDWR | O_CLOEXEC);
    if (copy < 0) return copy;
    sys(lseek, copy, sys(lseek, descriptor, 0, SEEK_CUR), SEEK_SET);
    return replace_descriptor(descriptor, copy);
}

/* Any call that needs a descriptor to be open for writing. */
long update(const struct call *call, long *arguments) {
    long result = repeat(call, arguments);
    if (call->number == SYS_fcntl && arguments[1] == F_GETFL && is_marked(result)) return (result & ~MARK) | O_RDWR;
    if (result != -EBADF && result != -EINVAL) return result;
    long flags = sys(fcntl, arguments[call->folder], F_GETFL);
    if (!is_marked(flags)) return result;
    result = switch_to_copy(arguments[call->folder], flags);
    return result ? result : repeat(call, arguments);
}

static unsigned long take_hexadecimal(char **text) {
    unsigned long number = 0;
    for (char digit; (digit = *(*text)++) >= '0';)
        number = number * 16 + (digit <= '9' ? digit - '0' : digit - 'a' + 10);
    return number;
}

/* Reads "START-END rw-s OFFSET DEVICE INODE PATH". */
static void parse_mapping(struct mapping *mapping) {
    char *text = mapping->line;
    mapping->start = take_hexadecimal(&text);
    mapping->end = take_hexadecimal(&text);
    mapping->is_writable = text[1] == 'w';
    mapping->is_shared = text[3] == 's';
    text += strlen("rw-s ");
    mapping->offset = take_hexadecimal(&text);
    mapping->inode = number_in(strchr(text, ' ') + 1);
    mapping->path = strchrnul(text, '/');
}

static bool find_mapping(unsigned long address, struct mapping *mapping) {
    char chunk[512];
    long file = sys(openat, AT_FDCWD, "/proc/self/maps", O_RDONLY | O_CLOEXEC), size;
    size_t length = 0;
    bool is_found = false;
    while (!is_found && (size = sys(read, file, chunk, sizeof chunk)) > 0) {
        for (long i = 0; !is_found && i < size; i++) {
            if (chunk[i] != '\n') {
                if (length < sizeof mapping->line - 1) mapping->line[length++] = chunk[i];
                continue;
            }
            mapping->line[length] = 0;
            length = 0;
            parse_mapping(mapping);
            is_found = mapping->start <= address && address < mapping->end;
        }
    }
    sys(close, file);
    return is_found;
}

/* A shared and writable mapping is trapped, and has no room for the pass. So we never ask for both at once. */
static long map_shared(long *arguments) {
    long protection = arguments[2];
    arguments[2] &= ~PROT_WRITE;
    long address = kernel_without_pass(SYS_mmap, arguments);
    if (address < 0) return address;
    long result = sys(mprotect, address, arguments[1], protection);
    if (result) sys(munmap, address, arguments[1]);
    return result ? result : address;
}

/* Returns whether the access that faulted at this address can now be repeated. */
static bool map_copy(unsigned long address) {
    struct mapping mapping;
    struct place place;
    char key[KEY_BYTES];
    if (!find_mapping(address, &mapping) || !mapping.is_shared) return false;
    if (mapping.is_writable) return true; /* another thread was first */
    if (!is_registered(make_key(key, "mapped-", mapping.inode))) return false;
    if (locate(AT_FDCWD, mapping.path, false, &place) || claim(&place, NEED_CONTENT)) return false;
    if (!place.in_scratch) return false;
    long copy = sys(openat, AT_FDCWD, place.actual, O_RDWR | O_CLOEXEC), size = mapping.end - mapping.start;
    long fresh = map_shared((long[]){0, size, PROT_READ | PROT_WRITE, MAP_SHARED, copy, mapping.offset});
    sys(close, copy);
    return fresh > 0 && sys(mremap, fresh, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, mapping.start) > 0;
}

/* Any other fault happens again once this returns, and then meets the program's own handler. */
static void handle_fault(int signal, siginfo_t *cause, void *context __attribute__((unused))) {
    if (cause->si_code == SEGV_ACCERR && map_copy((unsigned long)cause->si_addr)) return;
    handles_faults = false;
    sys(rt_sigaction, signal, &programs_fault_action, NULL, sizeof programs_fault_action.mask);
    if (cause->si_code <= 0) sys(tkill, sys(gettid, 0), signal); /* it was sent */
}

long map_for_update(const struct call *call __attribute__((unused)), long *arguments) {
    struct stat status;
    char key[KEY_BYTES];
    if (!is_marked(sys(fcntl, arguments[4], F_GETFL))) return map_shared(arguments);
    sys(fstat, arguments[4], &status);
    register_key(make_key(key, "mapped-", status.st_ino));
    if (!__atomic_exchange_n(&handles_faults, true, __ATOMIC_SEQ_CST))
        set_handler(SIGSEGV, handle_fault, 0, &programs_fault_action);
    arguments[2] &= ~PROT_WRITE;
    return kernel_without_pass(SYS_mmap, arguments);
}
