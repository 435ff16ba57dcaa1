/* The other ways to reach a process outside the run, or the machine itself: signals, priorities, pipes and devices. */
#include "fence.h"

#include <dirent.h>
#include <signal.h>
#include <sys/resource.h>

#define IOPRIO_WHO_PROCESS 1

/* Terminals, and what GPUs and their networks need. */
static const char *const harmless_devices[] = {
    "/dev/null", "/dev/zero", "/dev/full",   "/dev/random", "/dev/urandom", "/dev/ptmx",  "/dev/pts/",   "/dev/nvidia",
    "/dev/dxg",  "/dev/dri/", "/dev/kfd",    "/dev/accel",  "/dev/gdrdrv",  "/dev/nvmap", "/dev/nvhost", "/dev/nvgpu",
    "/dev/infiniband/",
};

/* The run's number is kept as the limit on file locks, which Linux has long ignored. Children inherit it whatever
 * becomes of their variables, parents and sessions, and it can be read of any thread, and of a zombie. */
bool is_own_process(long pid) {
    struct rlimit limit;
    return !sys(prlimit64, pid, RLIMIT_LOCKS, NULL, &limit) && limit.rlim_cur == run_number;
}

bool mark_own_process(void) {
    struct rlimit limit;
    if (sys(prlimit64, 0, RLIMIT_LOCKS, NULL, &limit)) return false;
    limit.rlim_cur = run_number;
    return !sys(prlimit64, 0, RLIMIT_LOCKS, &limit, NULL);
}

static bool is_outsider(pid_t pid) {
    return pid > 0 && pid != sys(getpid, 0) && !is_own_process(pid) && sys(getpgid, pid) != -ESRCH;
}

static void hold_back_process(const char *kind, pid_t pid) {
    char text[KEY_BYTES];
    hold_back(kind, make_key(text, "process ", pid));
}

/* An outsider that was told to end seems to have ended, as a script may wait for that. */
static long signal_one(const struct call *call, long *arguments, pid_t pid, int signal) {
    char key[KEY_BYTES];
    if (!is_outsider(pid)) return repeat(call, arguments);
    if (is_registered(make_key(key, "ended-", pid))) return -ESRCH;
    long refusal = sys(kill, pid, 0);
    if (refusal || !signal) return refusal;
    if (signal == SIGTERM || signal == SIGKILL || signal == SIGINT) register_key(key);
    hold_back_process("signal", pid);
    return 0;
}

long send_signal(const struct call *call, long *arguments) {
    return signal_one(call, arguments, arguments[0], arguments[call->flags]);
}

/* Returns an outsider in this process group, or in any if the group is 0. Returns 0 if there is none. */
static pid_t outsider_in(pid_t group) {
    char entries[1024] __attribute__((aligned(8)));
    long folder = sys(openat, AT_FDCWD, "/proc", O_RDONLY | O_DIRECTORY | O_CLOEXEC), size;
    pid_t found = folder < 0;
    while (!found && (size = sys(getdents64, folder, entries, sizeof entries)) > 0) {
        for (char *at = entries; !found && at < entries + size; at += ((struct dirent64 *)at)->d_reclen) {
            pid_t pid = number_in(((struct dirent64 *)at)->d_name);
            if (pid && (!group || sys(getpgid, pid) == group) && is_outsider(pid)) found = pid;
        }
    }
    sys(close, folder);
    return found;
}

long signal_process_or_group(const struct call *call, long *arguments) {
    pid_t target = arguments[0];
    if (target > 0) return send_signal(call, arguments);
    pid_t group = target ? -target : sys(getpgid, 0);
    pid_t outsider = outsider_in(target == -1 ? 0 : group);
    if (!outsider) return repeat(call, arguments);
    if ((int)arguments[1]) hold_back_process("signal", outsider);
    return 0;
}

long signal_descriptor(const struct call *call, long *arguments) {
    char text[256];
    long file = sys(openat, AT_FDCWD, make_key(text, "/proc/self/fdinfo/", (unsigned)arguments[0]), O_CLOEXEC);
    memset(text, 0, sizeof text);
    sys(read, file, text, sizeof text - 1);
    sys(close, file);
    const char *line = strstr(text, "\nPid:\t");
    return line ? signal_one(call, arguments, number_in(after(line, "\nPid:\t")), arguments[1]) : -ENOSYS;
}

/* Sets a process's CPUs, scheduling or limits, or traces it. */
long adjust_process(const struct call *call, long *arguments) {
    pid_t pid = arguments[call->flags];
    bool only_reads = call->number == SYS_prlimit64 && !arguments[2];
    if (only_reads || !is_outsider(pid)) return repeat(call, arguments);
    hold_back_process("change", pid);
    return call->number == SYS_ptrace ? -EPERM : 0;
}

/* The first argument says whether the second is a process, a group or a user. */
long adjust_priority(const struct call *call, long *arguments) {
    int scope = arguments[0] - (call->number == SYS_ioprio_set ? IOPRIO_WHO_PROCESS : PRIO_PROCESS);
    if (scope == PRIO_PROCESS) return adjust_process(call, arguments);
    pid_t group = (pid_t)arguments[1] ? arguments[1] : sys(getpgid, 0);
    pid_t outsider = outsider_in(scope == PRIO_PGRP ? group : 0);
    if (!outsider) return repeat(call, arguments);
    hold_back_process("change", outsider);
    return 0;
}

/* Restarts the machine, or sets its name, clock, network, swap or modules. */
long change_machine(const struct call *call __attribute__((unused)), long *arguments __attribute__((unused))) {
    hold_back("change", "this machine");
    return -EPERM;
}

/* Whether a write to this place is a message to the kernel or to another program. */
bool writes_to_outsider(const struct place *place) {
    if (!is_fenced || place->in_scratch || !place->exists) return false;
    const char *path = place->actual, *in_proc = after(path, "/proc/");
    if (in_proc) return !number_in(in_proc) || is_outsider(number_in(in_proc));
    if (after(path, "/sys/")) return true;
    mode_t type = type_of(path);
    /* Where writes are real, only its folder tells a service's pipe from one that the run has made. */
    if (type == S_IFIFO) return place->area->mirror || after(path, "/run/");
    if (type != S_IFCHR && type != S_IFBLK) return false;
    for (unsigned i = 0; i < COUNT(harmless_devices); i++)
        if (after(path, harmless_devices[i])) return false;
    return strcmp(path, "/dev/tty");
}
