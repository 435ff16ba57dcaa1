/* A copy-on-write view of the file system, for a process and all that it starts. It needs no privilege.
 *
 * trap.c makes the kernel send SIGSYS in place of each system call that takes a path. calls.c repeats the call with
 * the path that paths.c finds, after copies.c has brought whatever it would change into scratch space. Working on
 * system calls covers every language, and the calls that libc makes inside fopen, glob or posix_spawn.
 *
 * Scratch space mirrors the real tree. What has not been changed is a *placeholder*: a symbolic link to
 * "preflight:REAL PATH", where a final slash means "the entry of my name in that folder". A folder starts out partial,
 * with one placeholder named REST for all the names that it lacks. Before it is listed or loses a real entry, it gets
 * a placeholder for each name. The kernel then lists, renames and deletes as usual.
 *
 * All of this runs in a signal handler, perhaps on a small stack or after vfork: no malloc, errno or mutable globals.
 */
#pragma once
#include "kernel.h"

#pragma GCC visibility push(hidden)

#define PATH_BYTES 1024
#define PLACEHOLDER "preflight:"
#define REST ".preflight-rest"
#define SETTINGS_VARIABLE "PREFLIGHT_SCRATCH="
#define WRITE_FLAGS (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* paths.c */

/* A tree, and the folder that takes its changes. Without a mirror, changes are real. The root "/" is stored as "". */
struct area {
    const char *root, *mirror;
};

struct place {
    char path[PATH_BYTES];   /* as the program sees it: absolute, without links or dots */
    char actual[PATH_BYTES]; /* where its content is */
    const struct area *area;
    bool in_scratch, exists;
};

extern const char *settings_entry, *library_path, *lock_path, *reads_path;

bool read_settings(const char *entry);
bool append(char *path, const char *tail);
const char *after(const char *text, const char *prefix);
long read_link(const char *path, char *target);
long descriptor_path(int descriptor, char *path);
bool is_real_path(const char *path);
void hide_mirror(char *path);
bool origin_of(const char *slot, char *origin);
long locate(int folder, const char *name, bool follow, struct place *place);
mode_t type_of(const char *path);

/* copies.c */

/* How much of a real file a change needs in scratch space. */
enum need { NEED_NAME, NEED_EMPTY_FILE, NEED_CONTENT };

long claim(struct place *place, enum need need);
long claim_for_removal(struct place *place, enum need need);
long complete(const char *folder);

/* calls.c and process.c */

struct call;
typedef long emulator(const struct call *call, long *arguments);

enum effect { READS, WRITES, OPENS };

struct call {
    long number;
    emulator *emulate;
    enum effect effect;
    signed char folder, path, flags; /* positions among the arguments, or NONE */
    bool follows;                    /* a link at the end of the path, unless the flags say otherwise */
};

#define NONE (-1)

extern const struct call calls[];
extern const unsigned call_count;

long repeat(const struct call *call, const long *arguments);
long locate_argument(const struct call *call, const long *arguments, struct place *place);
emulator run_program, set_signal_action, set_signal_mask, wait_for_signal;

#pragma GCC visibility pop
