/* Bringing what a call is about to change into scratch space. Real files are only ever read here. */
#include "fence.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

#ifndef RENAME_EXCHANGE
#define RENAME_EXCHANGE 2
#endif

#define CHUNK_BYTES (16L << 20)
#define PERMISSIONS 0777

/* Held by one thread of all the processes. Signals wait meanwhile, as their handlers may write files too. */
struct lock {
    long descriptor;
    unsigned long mask;
};

static struct lock lock(void) {
    struct lock held;
    unsigned long all = ~0UL;
    sys(rt_sigprocmask, SIG_SETMASK, &all, &held.mask, sizeof all);
    held.descriptor = sys(openat, AT_FDCWD, lock_path, O_RDWR | O_CLOEXEC);
    sys(flock, held.descriptor, LOCK_EX);
    return held;
}

static long unlock(struct lock held, long result) {
    sys(flock, held.descriptor, LOCK_UN); /* closing is not enough if another thread has forked */
    sys(close, held.descriptor);
    sys(rt_sigprocmask, SIG_SETMASK, &held.mask, NULL, sizeof held.mask);
    return result;
}

static long make_placeholder(const char *origin, const char *ending, int folder, const char *name) {
    char target[PATH_BYTES] = PLACEHOLDER;
    if (!append(target, origin) || !append(target, ending)) return -ENAMETOOLONG;
    return sys(symlinkat, target, folder, name);
}

static long make_partial_folder(const char *origin, const char *draft, mode_t mode) {
    long result = sys(mkdirat, AT_FDCWD, draft, mode | S_IRWXU);
    if (result) return result;
    long folder = sys(openat, AT_FDCWD, draft, O_PATH | O_CLOEXEC);
    if (folder < 0) return folder;
    result = make_placeholder(origin, "/", folder, REST);
    sys(close, folder);
    return result;
}

/* Skips holes, so that a large and mostly empty memory map stays cheap. */
static long copy_content(int from, int to, off_t size) {
    for (off_t at = 0; at < size;) {
        long data = sys(lseek, from, at, SEEK_DATA);
        if (data == -ENXIO) break;
        if (data > at) at = data;
        long hole = sys(lseek, from, at, SEEK_HOLE);
        sys(lseek, to, at, SEEK_SET);
        long copied = sys(sendfile, to, from, &at, hole > at && hole - at < CHUNK_BYTES ? hole - at : CHUNK_BYTES);
        if (copied <= 0) return copied;
    }
    return sys(ftruncate, to, size);
}

static long copy_file(const char *origin, const char *draft, const struct stat *status, enum need need) {
    long to = sys(openat, AT_FDCWD, draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (to < 0) return to;
    long result = 0;
    if (need == NEED_CONTENT) {
        long from = sys(openat, AT_FDCWD, origin, O_RDONLY | O_CLOEXEC);
        result = from < 0 ? from : copy_content(from, to, status->st_size);
        sys(close, from);
    }
    /* The copy is ours, so its owner may do what we may do with the original. */
    mode_t ours = sys(faccessat, AT_FDCWD, origin, W_OK) ? S_IRUSR : S_IRUSR | S_IWUSR;
    struct timespec times[] = {status->st_atim, status->st_mtim};
    sys(fchmod, to, (status->st_mode & PERMISSIONS) | ours);
    sys(utimensat, to, NULL, times, 0);
    sys(close, to);
    return result;
}

static long make_draft(char *origin, const char *draft, const struct stat *status, enum need need) {
    if (S_ISDIR(status->st_mode)) return make_partial_folder(origin, draft, status->st_mode & PERMISSIONS);
    if (S_ISREG(status->st_mode) && need != NEED_NAME) return copy_file(origin, draft, status, need);
    if (!S_ISLNK(status->st_mode)) return make_placeholder(origin, "", AT_FDCWD, draft);
    long result = read_link(origin, origin);
    return result < 0 ? result : sys(symlinkat, origin, AT_FDCWD, draft);
}

/* Gives a slot an entry of its own, if it stands for a real one. Readers see it appear whole. */
static long fill_slot(const struct area *area, const char *slot, enum need need) {
    char origin[PATH_BYTES], draft[PATH_BYTES] = "";
    struct stat status;
    if (!origin_of(slot, origin)) return 0;
    long result = sys(newfstatat, AT_FDCWD, origin, &status, AT_SYMLINK_NOFOLLOW);
    if (result == -ENOENT) sys(unlinkat, AT_FDCWD, slot, 0);
    if (result) return result == -ENOENT ? 0 : result;

    char ending[KEY_BYTES];
    make_key(ending, ".draft-", sys(gettid, 0));
    if (!append(draft, area->mirror) || !append(draft, ending)) return -ENAMETOOLONG;
    result = make_draft(origin, draft, &status, need);
    if (!result) result = sys(renameat, AT_FDCWD, draft, AT_FDCWD, slot);
    if (result == -ENOTDIR) { /* a folder cannot be renamed over a placeholder */
        result = sys(renameat2, AT_FDCWD, draft, AT_FDCWD, slot, RENAME_EXCHANGE);
        if (result && !sys(unlinkat, AT_FDCWD, slot, 0)) result = sys(renameat, AT_FDCWD, draft, AT_FDCWD, slot);
    }
    sys(unlinkat, AT_FDCWD, draft, 0);
    return result;
}

/* Makes the place's slot in scratch space its actual path, with every folder above it. */
long claim(struct place *place, enum need need) {
    const struct area *area = place->area;
    if (!area->mirror || place->in_scratch) return 0;
    char *slot = strcpy(place->actual, area->mirror);
    if (!append(slot, place->path + strlen(area->root))) return -ENAMETOOLONG;
    place->in_scratch = true;
    struct lock held = lock();
    long result = 0;
    for (char *slash = slot + strlen(area->mirror); !result && (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        result = fill_slot(area, slot, NEED_NAME);
        *slash = '/';
    }
    return unlock(held, result ? result : fill_slot(area, slot, need));
}

/* Hard links to one placeholder take no room, and a folder may hold a million images. */
static long add_placeholders(int real, int folder, const char *rest_target) {
    char entries[2048] __attribute__((aligned(8))), model[sizeof((struct dirent64 *)0)->d_name] = REST;
    long size;
    while ((size = sys(getdents64, real, entries, sizeof entries)) > 0) {
        for (char *at = entries; at < entries + size; at += ((struct dirent64 *)at)->d_reclen) {
            const char *name = ((struct dirent64 *)at)->d_name;
            long result = sys(linkat, folder, model, folder, name, 0);
            if (result && result != -EEXIST && !(result = sys(symlinkat, rest_target, folder, name)))
                strcpy(model, name); /* the last one has as many links as the file system allows */
            if (result && result != -EEXIST) return result;
        }
    }
    return size;
}

/* Completes the folder if it is partial, and if its real counterpart has an entry of this name. */
static long complete_if_real(const char *path, const char *name) {
    char target[PATH_BYTES] = "";
    struct stat status;
    long folder = sys(openat, AT_FDCWD, path, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (folder < 0) return folder == -ENOTDIR || folder == -ENOENT ? 0 : folder;
    struct lock held = lock();
    long result = 0;
    if (sys(readlinkat, folder, REST, target, sizeof target - 1) > 0 && after(target, PLACEHOLDER)) {
        const char *origin = after(target, PLACEHOLDER);
        long real = sys(openat, AT_FDCWD, origin, O_PATH | O_CLOEXEC);
        if (real < 0 || !sys(newfstatat, real, name, &status, AT_SYMLINK_NOFOLLOW)) {
            long listing = sys(openat, AT_FDCWD, origin, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
            sys(newfstatat, folder, ".", &status, 0);
            result = listing < 0 ? listing : add_placeholders(listing, folder, target);
            if (!result || result == -ENOENT) result = sys(unlinkat, folder, REST, 0);
            struct timespec times[] = {status.st_atim, status.st_mtim}; /* to the program, nothing has changed */
            sys(utimensat, folder, ".", times, 0);
            sys(close, listing);
        }
        sys(close, real);
    }
    sys(close, folder);
    return unlock(held, result);
}

/* Gives a partial folder in scratch space an entry for each real name. Any other path is left as it is. */
long complete(const char *folder) { return complete_if_real(folder, "."); }

/* Claims a place whose name is about to go, so that no real entry shows through afterwards. */
long claim_for_removal(struct place *place, enum need need) {
    if (!place->area->mirror) return 0;
    long result = claim(place, need);
    if (result) return result;
    if (!strcmp(place->actual, place->area->mirror)) return -EBUSY;
    char *slash = strrchr(place->actual, '/');
    *slash = 0;
    result = complete_if_real(place->actual, slash + 1);
    *slash = '/';
    return result;
}

static long move_content(int from, int to, const struct stat *status) {
    if (!S_ISDIR(status->st_mode)) return copy_content(from, to, status->st_size);
    char entries[512] __attribute__((aligned(8)));
    long size;
    while ((size = sys(getdents64, from, entries, sizeof entries)) > 0) {
        for (char *at = entries; at < entries + size; at += ((struct dirent64 *)at)->d_reclen) {
            const char *name = ((struct dirent64 *)at)->d_name;
            long result = strcmp(name, ".") && strcmp(name, "..") ? move_between_disks(from, name, to, name) : 0;
            if (result) return result;
        }
    }
    return size;
}

static long move_link(int from_folder, const char *from, int to_folder, const char *to) {
    char target[PATH_BYTES] = "";
    long result = sys(readlinkat, from_folder, from, target, sizeof target - 1);
    return result < 0 ? result : sys(symlinkat, target, to_folder, to);
}

/* Does the work of a rename, for two places on one real disk whose mirrors lie on two. */
long move_between_disks(int from_folder, const char *from, int to_folder, const char *to) {
    struct stat status;
    long result = sys(newfstatat, from_folder, from, &status, AT_SYMLINK_NOFOLLOW);
    if (result) return result;
    int removal = S_ISDIR(status.st_mode) ? AT_REMOVEDIR : 0, mode = status.st_mode & PERMISSIONS;
    result = sys(unlinkat, to_folder, to, removal);
    if (result && result != -ENOENT) return result;
    if (S_ISLNK(status.st_mode)) {
        result = move_link(from_folder, from, to_folder, to);
    } else {
        if (removal) sys(mkdirat, to_folder, to, mode | S_IRWXU);
        long source = sys(openat, from_folder, from, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        long target = sys(openat, to_folder, to, (removal ? O_RDONLY : O_WRONLY | O_CREAT) | O_CLOEXEC, mode);
        result = source < 0 || target < 0 ? -EXDEV : move_content(source, target, &status);
        sys(close, source);
        sys(close, target);
    }
    return result ? result : sys(unlinkat, from_folder, from, removal);
}
