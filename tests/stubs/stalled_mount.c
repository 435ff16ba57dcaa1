/* With LD_PRELOAD, any call on a path that contains "stalled-mount" never returns, as on a dead NFS server. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

typedef long (*Call)(long, long, long, long, long);

/* The path is argument `a` or `b`. The others pass through in their registers, whatever their types. */
#define STALL(name, path)                                          \
    long stall_##name(long, long, long, long, long) __asm__(#name); \
    long stall_##name(long a, long b, long c, long d, long e) {    \
        while (path && strstr((const char *)path, "stalled-mount")) \
            pause();                                               \
        return ((Call)dlsym(RTLD_NEXT, #name))(a, b, c, d, e);     \
    }

STALL(access, a)
STALL(open, a)
STALL(open64, a)
STALL(opendir, a)
STALL(readlink, a)
STALL(stat, a)
STALL(stat64, a)
STALL(lstat, a)
STALL(lstat64, a)
STALL(statvfs, a)
STALL(statvfs64, a)
STALL(__xstat64, b)
STALL(__lxstat64, b)
