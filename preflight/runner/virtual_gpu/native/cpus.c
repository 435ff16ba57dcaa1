/* The target machine's CPU count, PREFLIGHT_CPUS, by which scripts choose their number of workers.
 *
 * Only Python and `nproc` are told. OpenMP and BLAS would start that many threads on the CPUs that are really here.
 */
#include "device.h"

#include <dlfcn.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

extern long __sysconf(int name); /* glibc's own; dlsym may allocate, and allocators call sysconf as they start */

int target_cpus(void) {
    const char *count = getenv("PREFLIGHT_CPUS");
    return count ? atoi(count) : (int)__sysconf(_SC_NPROCESSORS_CONF);
}

/* 0 if this caller is to get the true count. */
static int cpus_for(const void *caller) {
    const char *count = getenv("PREFLIGHT_CPUS");
    Dl_info from;
    if (!count || !dladdr(caller, &from) || !from.dli_fname) return 0;
    const char *name = basename(from.dli_fname);
    int is_told = !strncmp(name, "python", 6) || !strncmp(name, "libpython", 9) || !strcmp(name, "nproc");
    return is_told ? atoi(count) : 0;
}

long sysconf(int name) {
    int is_count = name == _SC_NPROCESSORS_ONLN || name == _SC_NPROCESSORS_CONF;
    int cpus = is_count ? cpus_for(__builtin_return_address(0)) : 0;
    return cpus ? cpus : __sysconf(name);
}

int sched_getaffinity(pid_t pid, size_t size, cpu_set_t *set) {
    int cpus = cpus_for(__builtin_return_address(0));
    memset(set, 0, size);
    /* A set that is too small for one CPU gets EINVAL, on which callers come back with a larger one. */
    if ((size_t)cpus > 8 * size) size = 0;
    if (syscall(SYS_sched_getaffinity, pid, size, set) < 0) return -1;
    if (cpus) memset(set, 0, size);
    for (int cpu = 0; cpu < cpus; cpu++) CPU_SET_S(cpu, size, set);
    return 0;
}
