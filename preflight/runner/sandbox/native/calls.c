/* The system calls that name files, each repeated on the file that stands for its path. */
#include "fence.h"

#include <dirent.h>
#include <stddef.h>
#include <unistd.h>

/* Older headers lack these. The times of a struct statx are as large as a timespec. */
#define STATX_MODE_OFFSET 28
#define STATX_MTIME_OFFSET 112
#define FACCESSAT2 439
#define PIDFD_SEND_SIGNAL 424

long repeat(const struct call *call, const long *arguments) {
    return kernel(call->number, arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]);
}

static long repeat_at(const struct call *call, long *arguments, const char *path) {
    arguments[call->path] = (long)path;
    return repeat(call, arguments);
}

static int flags_of(const struct call *call, const long *arguments) {
    return call->flags == NONE ? 0 : arguments[call->flags];
}

static int folder_of(const struct call *call, const long *arguments) {
    return call->folder == NONE ? AT_FDCWD : arguments[call->folder];
}

/* Whether the call is about its descriptor, as fchmod is, or fstatat with an empty path. */
static bool has_no_path(const struct call *call, const long *arguments) {
    const char *path = call->path == NONE ? NULL : (const char *)arguments[call->path];
    return call->folder != NONE && (!path || !*path);
}

long locate_argument(const struct call *call, const long *arguments, struct place *place) {
    int flags = flags_of(call, arguments);
    bool follow = call->follows ? !(flags & AT_SYMLINK_NOFOLLOW) : flags & AT_SYMLINK_FOLLOW;
    return locate(folder_of(call, arguments), (const char *)arguments[call->path], follow, place);
}

/* The new name of a rename or a link, which follows the old one among the arguments. */
static long locate_new_name(const struct call *call, long *arguments, struct place *place) {
    int position = call->folder == NONE ? 1 : 3;
    const char *name = (const char *)arguments[position];
    arguments[position] = (long)place->actual;
    return locate(call->folder == NONE ? AT_FDCWD : arguments[2], name, false, place);
}

static bool is_real_folder(const char *path) {
    char opened[PATH_BYTES];
    long folder = sys(openat, AT_FDCWD, path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    bool is_there = descriptor_path(folder, opened) > 0 && !strcmp(opened, path);
    sys(close, folder);
    return is_there;
}

/* The path to read. A descriptor or a working directory must lead back to the folder's present name, and a folder
 * must keep its identity when its content changes. So the real folder serves wherever there is one of that name. */
static const char *readable(struct place *place) {
    if (!strcmp(place->actual, place->path) || type_of(place->actual) != S_IFDIR) return place->actual;
    if (is_real_folder(place->path)) return place->path;
    if (!claim(place, NEED_NAME)) complete(place->actual); /* or listing it would seem to change it */
    return place->actual;
}

/* Scratch space is ours, so it would allow what the real job will be refused. */
static long refusal(const char *real_path) {
    long result = sys(faccessat, AT_FDCWD, real_path, W_OK);
    return result == -EACCES || result == -EROFS ? result : 0;
}

static long refusal_of_folder(struct place *place) {
    char *name = strrchr(place->path, '/') + 1, first = *name;
    *name = 0;
    long result = refusal(place->path);
    *name = first;
    return result;
}

long claim_new_name(struct place *place) {
    if (place->exists) return -EEXIST;
    long result = refusal_of_folder(place);
    return result ? result : claim(place, NEED_NAME);
}

static long look(const struct call *call, long *arguments) {
    struct place place;
    if (has_no_path(call, arguments)) return repeat(call, arguments);
    long result = locate_argument(call, arguments, &place);
    return result ? result : repeat_at(call, arguments, readable(&place));
}

/* A changed folder reports the time of its change, by which Python's importer notices a new module. */
static long status_of(const struct call *call, long *arguments, struct place *place, char *modified) {
    struct stat changed;
    const char *path = readable(place);
    bool is_fstat = call->path == NONE;
    long result = is_fstat ? sys(newfstatat, AT_FDCWD, path, arguments[1], 0) : repeat_at(call, arguments, path);
    if (!result && path != place->actual && !sys(newfstatat, AT_FDCWD, place->actual, &changed, 0))
        memcpy(modified, &changed.st_mtim, sizeof changed.st_mtim);
    return result;
}

/* A folder's descriptor gives the same answer as its path, and the same after it was listed, which `tar` checks. */
static long look_at_status(const struct call *call, long *arguments, char *modified, const char *mode) {
    struct place place;
    if (!has_no_path(call, arguments)) {
        long result = locate_argument(call, arguments, &place);
        return result ? result : status_of(call, arguments, &place, modified);
    }
    long result = repeat(call, arguments);
    if (result || !S_ISDIR(*(const unsigned short *)mode)) return result;
    if (locate(arguments[0], ".", true, &place) || !place.in_scratch || !place.exists) return 0;
    return status_of(call, arguments, &place, modified);
}

static long get_stat(const struct call *call, long *arguments) {
    char *status = (char *)arguments[call->path == NONE ? 1 : call->path + 1];
    char *modified = status + offsetof(struct stat, st_mtim);
    return look_at_status(call, arguments, modified, status + offsetof(struct stat, st_mode));
}

static long get_statx(const struct call *call, long *arguments) {
    char *status = (char *)arguments[4];
    return look_at_status(call, arguments, status + STATX_MTIME_OFFSET, status + STATX_MODE_OFFSET);
}

static long get_link(const struct call *call, long *arguments) {
    struct place place;
    if (has_no_path(call, arguments)) return repeat(call, arguments);
    long result = locate_argument(call, arguments, &place);
    if (result) return result;
    if (!after(place.path, "/proc/")) return repeat_at(call, arguments, place.actual);
    if (*static_program && !strcmp((char *)arguments[call->path], "/proc/self/exe"))
        strcpy(place.path, static_program);
    else if ((result = read_link(place.actual, place.path)) < 0)
        return result;
    hide_mirror(place.path);
    size_t length = strnlen(place.path, arguments[call->path + 2]);
    memcpy((char *)arguments[call->path + 1], place.path, length);
    return length;
}

static long get_working_directory(const struct call *call, long *arguments) {
    long result = repeat(call, arguments);
    if (result < 0) return result;
    hide_mirror((char *)arguments[0]);
    return strlen((char *)arguments[0]) + 1;
}

/* Makes a descriptor stand for the other's file, and closes the other. */
long replace_descriptor(int descriptor, int other) {
    sys(dup3, other, descriptor, sys(fcntl, descriptor, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
    return sys(close, other);
}

/* Points the descriptor of a changed folder at its entries in scratch space. */
static long switch_to_scratch(int descriptor) {
    struct place place;
    if (locate(descriptor, ".", true, &place) || !place.in_scratch) return 0;
    long result = complete(place.actual);
    if (result) return result;
    long folder = sys(openat, AT_FDCWD, place.actual, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return folder < 0 ? folder : replace_descriptor(descriptor, folder);
}

static long list(const struct call *call, long *arguments) {
    long result = sys(lseek, arguments[0], 0, SEEK_CUR) ? 0 : switch_to_scratch(arguments[0]);
    if (!result) result = repeat(call, arguments);
    for (long at = 0; at < result;) {
        struct dirent64 *entry = (struct dirent64 *)(arguments[1] + at);
        if (entry->d_type == DT_LNK) entry->d_type = DT_UNKNOWN; /* it may be a placeholder, so the caller must ask */
        at += entry->d_reclen;
    }
    return result;
}

static long claim_for_writing(struct place *place, int flags) {
    if (!place->exists) return flags & O_CREAT ? claim_new_name(place) : -ENOENT;
    if ((flags & O_CREAT) && (flags & O_EXCL)) return -EEXIST;
    if (place->in_scratch || !(flags & WRITE_FLAGS & ~O_CREAT)) return 0;
    mode_t type = type_of(place->actual);
    if (type && type != S_IFREG && type != S_IFDIR) return 0; /* a device or a pipe has no content to protect */
    long result = refusal(place->actual);
    return result ? result : claim(place, flags & O_TRUNC ? NEED_EMPTY_FILE : NEED_CONTENT);
}

/* Lists the user's files that are read, so that a later check can tell whether they have changed.
   Links stay in the path, as one may be pointed at other data. */
static void log_read(const struct place *place, int folder, const char *name, int flags) {
    bool is_users = place->area->mirror || !*place->area->root;
    if (!place->exists || place->in_scratch || !is_users || strstr(place->path, "-packages/")) return;
    if ((flags & (O_DIRECTORY | O_PATH | O_TRUNC | O_APPEND)) || (flags & O_ACCMODE) == O_WRONLY) return;
    char path[PATH_BYTES] = "";
    if (*name != '/' && (descriptor_path(folder, path) < 0 || !append(path, "/"))) return;
    if (append(path, name)) append_to_log("reads", path);
}

static long open_file(const struct call *call, long *arguments) {
    struct place place;
    int flags = call->flags == NONE ? O_WRONLY | O_CREAT | O_TRUNC : arguments[call->flags];
    bool follow = !(flags & O_NOFOLLOW) && !((flags & O_CREAT) && (flags & O_EXCL));
    long result = locate(folder_of(call, arguments), (const char *)arguments[call->path], follow, &place);
    if (result) return diverts_writes ? result : repeat(call, arguments);
    log_read(&place, folder_of(call, arguments), (const char *)arguments[call->path], flags);
    if ((flags & O_ACCMODE) && writes_to_outsider(&place) && !refusal(place.actual)) {
        hold_back("write", place.path);
        return repeat_at(call, arguments, "/dev/null");
    }
    if (!diverts_writes) return repeat(call, arguments);
    if (!(flags & WRITE_FLAGS)) return repeat_at(call, arguments, readable(&place));
    if ((result = open_without_copy(&place, flags)) >= 0) return result;
    result = claim_for_writing(&place, flags);
    return result ? result : repeat_at(call, arguments, place.actual);
}

static long create(const struct call *call, long *arguments) {
    struct place place;
    long result = locate_argument(call, arguments, &place);
    if (!result) result = claim_new_name(&place);
    return result ? result : repeat_at(call, arguments, place.actual);
}

/* Changes a file's size, mode, owner, times or attributes. Through a descriptor of a real file, it does nothing. */
static long alter(const struct call *call, long *arguments) {
    struct place place;
    if (has_no_path(call, arguments)) {
        long result = descriptor_path(arguments[call->folder], place.path);
        if (result < 0) return result;
        return is_real_path(place.path) ? 0 : repeat(call, arguments);
    }
    long result = locate_argument(call, arguments, &place);
    if (result) return result;
    if (!place.exists) return -ENOENT;
    result = claim(&place, NEED_CONTENT);
    return result ? result : repeat_at(call, arguments, place.actual);
}

static long remove_name(const struct call *call, long *arguments) {
    struct place place;
    long result = locate_argument(call, arguments, &place);
    if (!result) result = place.exists ? refusal_of_folder(&place) : -ENOENT;
    if (!result) result = claim_for_removal(&place, NEED_NAME);
    if (!result && place.in_scratch) result = complete(place.actual); /* only then can it be empty */
    return result ? result : repeat_at(call, arguments, place.actual);
}

/* A cache's mirror lies on the cache's disk, and that of the folders around it may not. */
static bool is_on_one_disk(const struct area *one, const struct area *other) {
    return one->mirror && other->mirror && strcmp(one->root, "/dev/shm") && strcmp(other->root, "/dev/shm");
}

static long rename_file(const struct call *call, long *arguments) {
    struct place old, new;
    long result = locate_argument(call, arguments, &old);
    if (!result) result = locate_new_name(call, arguments, &new);
    if (!result) result = old.exists ? refusal_of_folder(&old) : -ENOENT;
    if (!result) result = refusal_of_folder(&new);
    if (!result) result = claim_for_removal(&old, new.area->mirror ? NEED_NAME : NEED_CONTENT);
    if (!result) result = claim(&new, NEED_NAME);
    if (!result && new.in_scratch) result = complete(new.actual);
    if (!result) result = repeat_at(call, arguments, old.actual);
    if (result != -EXDEV || !is_on_one_disk(old.area, new.area)) return result;
    if (call->number != SYS_renameat2 || !(int)arguments[4] || !new.exists)
        return move_between_disks(AT_FDCWD, old.actual, AT_FDCWD, new.actual);
    return result;
}

static long link_file(const struct call *call, long *arguments) {
    struct place old, new;
    long result = locate_argument(call, arguments, &old);
    if (!result) result = locate_new_name(call, arguments, &new);
    if (!result) result = old.exists ? claim_new_name(&new) : -ENOENT;
    if (!result) result = claim(&old, NEED_CONTENT);
    return result ? result : repeat_at(call, arguments, old.actual);
}

const struct call calls[] = {
    /* number, emulator, effect, folder, path, flags, follows */
    {SYS_openat, open_file, OPENS, 0, 1, 2, true},
    {SYS_newfstatat, get_stat, READS, 0, 1, 3, true},
    {SYS_getdents64, list, READS, 0, NONE, NONE, false},
    {SYS_readlinkat, get_link, READS, 0, 1, NONE, false},
    {SYS_faccessat, look, READS, 0, 1, NONE, true},
    {SYS_chdir, look, READS, NONE, 0, NONE, true},
    {SYS_statfs, look, READS, NONE, 0, NONE, true},
    {SYS_getxattr, look, READS, NONE, 0, NONE, true},
    {SYS_lgetxattr, look, READS, NONE, 0, NONE, false},
    {SYS_listxattr, look, READS, NONE, 0, NONE, true},
    {SYS_llistxattr, look, READS, NONE, 0, NONE, false},
    {SYS_inotify_add_watch, look, READS, NONE, 1, NONE, true},
    {SYS_getcwd, get_working_directory, READS, NONE, NONE, NONE, false},
    {SYS_fstat, get_stat, READS, 0, NONE, NONE, true},
    {SYS_execve, run_program, SHEDS_TRAPS, NONE, 0, NONE, true},
    {SYS_rt_sigaction, set_signal_action, SHEDS_TRAPS, NONE, NONE, NONE, false},
    {SYS_rt_sigprocmask, set_signal_mask, SHEDS_TRAPS, NONE, NONE, NONE, false},
    {SYS_rt_sigsuspend, wait_for_signal, SHEDS_TRAPS, NONE, NONE, NONE, false},
    {SYS_mkdirat, create, WRITES, 0, 1, NONE, false},
    {SYS_mknodat, create, WRITES, 0, 1, NONE, false},
    {SYS_symlinkat, create, WRITES, 1, 2, NONE, false},
    {SYS_linkat, link_file, WRITES, 0, 1, 4, false},
    {SYS_unlinkat, remove_name, WRITES, 0, 1, NONE, false},
    {SYS_renameat, rename_file, WRITES, 0, 1, NONE, false},
    {SYS_renameat2, rename_file, WRITES, 0, 1, NONE, false},
    {SYS_truncate, alter, WRITES, NONE, 0, NONE, true},
    {SYS_fchmod, alter, WRITES, 0, NONE, NONE, true},
    {SYS_fchmodat, alter, WRITES, 0, 1, NONE, true},
    {SYS_fchown, alter, WRITES, 0, NONE, NONE, true},
    {SYS_fchownat, alter, WRITES, 0, 1, 4, true},
    {SYS_utimensat, alter, WRITES, 0, 1, 3, true},
    {SYS_setxattr, alter, WRITES, NONE, 0, NONE, true},
    {SYS_lsetxattr, alter, WRITES, NONE, 0, NONE, false},
    {SYS_fsetxattr, alter, WRITES, 0, NONE, NONE, true},
    {SYS_removexattr, alter, WRITES, NONE, 0, NONE, true},
    {SYS_lremovexattr, alter, WRITES, NONE, 0, NONE, false},
    {SYS_fremovexattr, alter, WRITES, 0, NONE, NONE, true},
    {SYS_statx, get_statx, READS, 0, 1, 2, true},
    {FACCESSAT2, look, READS, 0, 1, 3, true},
    {SYS_write, update, UPDATES, 0, NONE, NONE, false},
    {SYS_writev, update, UPDATES, 0, NONE, NONE, false},
    {SYS_pwrite64, update, UPDATES, 0, NONE, NONE, false},
    {SYS_pwritev, update, UPDATES, 0, NONE, NONE, false},
    {SYS_ftruncate, update, UPDATES, 0, NONE, NONE, false},
    {SYS_fallocate, update, UPDATES, 0, NONE, NONE, false},
    {SYS_fcntl, update, UPDATES, 0, NONE, NONE, false},
    {SYS_sendfile, update, UPDATES, 0, NONE, NONE, false},
    {SYS_mmap, map_for_update, UPDATES, 4, NONE, NONE, false},
    {SYS_bind, bind_socket, NAMES_SOCKET, NONE, NONE, NONE, false},
    {SYS_connect, connect_socket, NAMES_SOCKET, NONE, NONE, NONE, false},
    {SYS_listen, listen_on_socket, NAMES_SOCKET, NONE, NONE, NONE, false},
    {SYS_sendto, send_to, MAY_REACH_OUT, NONE, NONE, 4, false},
    {SYS_sendmsg, send_message, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_sendmmsg, send_messages, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_kill, signal_process_or_group, REACHES_OUT, NONE, NONE, 1, false},
    {SYS_tkill, send_signal, REACHES_OUT, NONE, NONE, 1, false},
    {SYS_tgkill, send_signal, REACHES_OUT, NONE, NONE, 2, false},
    {SYS_rt_sigqueueinfo, send_signal, REACHES_OUT, NONE, NONE, 1, false},
    {SYS_rt_tgsigqueueinfo, send_signal, REACHES_OUT, NONE, NONE, 2, false},
    {PIDFD_SEND_SIGNAL, signal_descriptor, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_prlimit64, adjust_process, MAY_REACH_OUT, NONE, NONE, 0, false},
    {SYS_sched_setaffinity, adjust_process, MAY_REACH_OUT, NONE, NONE, 0, false},
    {SYS_sched_setscheduler, adjust_process, MAY_REACH_OUT, NONE, NONE, 0, false},
    {SYS_sched_setparam, adjust_process, MAY_REACH_OUT, NONE, NONE, 0, false},
    {SYS_sched_setattr, adjust_process, MAY_REACH_OUT, NONE, NONE, 0, false},
    {SYS_migrate_pages, adjust_process, MAY_REACH_OUT, NONE, NONE, 0, false},
    {SYS_ptrace, adjust_process, MAY_REACH_OUT, NONE, NONE, 1, false},
    {SYS_setpriority, adjust_priority, REACHES_OUT, NONE, NONE, 1, false},
    {SYS_ioprio_set, adjust_priority, REACHES_OUT, NONE, NONE, 1, false},
    {SYS_reboot, change_machine, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_kexec_load, change_machine, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_sethostname, change_machine, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_settimeofday, change_machine, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_clock_settime, change_machine, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_swapon, change_machine, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_swapoff, change_machine, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_umount2, change_machine, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_init_module, change_machine, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_finit_module, change_machine, REACHES_OUT, NONE, NONE, NONE, false},
    {SYS_delete_module, change_machine, REACHES_OUT, NONE, NONE, NONE, false},
#ifdef SYS_open /* the older forms, which AArch64 lacks */
    {SYS_open, open_file, OPENS, NONE, 0, 1, true},
    {SYS_stat, get_stat, READS, NONE, 0, NONE, true},
    {SYS_lstat, get_stat, READS, NONE, 0, NONE, false},
    {SYS_readlink, get_link, READS, NONE, 0, NONE, false},
    {SYS_access, look, READS, NONE, 0, NONE, true},
    {SYS_creat, open_file, WRITES, NONE, 0, NONE, true},
    {SYS_mkdir, create, WRITES, NONE, 0, NONE, false},
    {SYS_mknod, create, WRITES, NONE, 0, NONE, false},
    {SYS_symlink, create, WRITES, NONE, 1, NONE, false},
    {SYS_link, link_file, WRITES, NONE, 0, NONE, false},
    {SYS_unlink, remove_name, WRITES, NONE, 0, NONE, false},
    {SYS_rmdir, remove_name, WRITES, NONE, 0, NONE, false},
    {SYS_rename, rename_file, WRITES, NONE, 0, NONE, false},
    {SYS_chmod, alter, WRITES, NONE, 0, NONE, true},
    {SYS_chown, alter, WRITES, NONE, 0, NONE, true},
    {SYS_lchown, alter, WRITES, NONE, 0, NONE, false},
    {SYS_utime, alter, WRITES, NONE, 0, NONE, true},
    {SYS_utimes, alter, WRITES, NONE, 0, NONE, true},
    {SYS_futimesat, alter, WRITES, 0, 1, NONE, true},
#endif
};

const unsigned call_count = COUNT(calls);
