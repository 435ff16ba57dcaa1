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
 * All of this runs in a signal handler, perhaps on a small stack or after vfork: no malloc or errno, and few globals.
 */
#pragma once
#include "kernel.h"

#pragma GCC visibility push(hidden)

#define PATH_BYTES 1024
#define PLACEHOLDER "preflight:"
#define REST ".preflight-rest"
#define SETTINGS_VARIABLE "PREFLIGHT_SCRATCH="
#define STATIC_VARIABLE "PREFLIGHT_STATIC="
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

extern const char *settings_entry, *library_path, *lock_path, *own_folder;
extern unsigned long run_number;
extern bool is_fenced, diverts_writes;

bool read_settings(const char *entry);
bool append(char *path, const char *tail);
const char *after(const char *text, const char *prefix);
unsigned long number_in(const char *text);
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
long move_between_disks(int from_folder, const char *from, int to_folder, const char *to);

/* calls.c */

struct call;
typedef long emulator(const struct call *call, long *arguments);

/* What a call can do, which decides when it is trapped. */
enum effect {
    READS = 1,
    WRITES = 2,
    OPENS = 4,
    UPDATES = 8,       /* it writes through a descriptor */
    SHEDS_TRAPS = 16,  /* it could leave a program without the handler */
    NAMES_SOCKET = 32, /* perhaps by a path */
    REACHES_OUT = 64,
    MAY_REACH_OUT = 128, /* unless its argument at `flags` is 0 */
};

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
long claim_new_name(struct place *place);
long replace_descriptor(int descriptor, int other);

/* process.c, static.c and updates.c */

extern char static_program[]; /* its path, if this process runs one */
extern bool handles_faults;   /* and keeps what the program asks for in `programs_fault_action` */
extern struct signal_action programs_fault_action;

emulator run_program, set_signal_action, set_signal_mask, wait_for_signal, update, map_for_update;
bool is_static_program(const char *path);
long load_static_program(const char *path, char **variables);
long open_without_copy(const struct place *place, int flags);

/* trap.c */

extern bool traps_loader;

void set_handler(int signal, void *handler, unsigned long flags, struct signal_action *old);
void handle_traps(unsigned long flags);
void add_trapped_code(unsigned long first, unsigned long last);
bool trap_updates(void);

#pragma GCC visibility pop
