/* Records what may be the virtual GPU's own fault, one line each in the file PREFLIGHT_FAULTS. */
#include "device.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
static struct sigaction earlier[COUNT(crashes)];

static void record(const char *kind, const char *subject) {
    const char *path = getenv("PREFLIGHT_FAULTS");
    char line[512];
    int file = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (file < 0) return;
    ssize_t written = write(file, line, snprintf(line, sizeof line, "%s %.400s\n", kind, subject));
    (void)written; /* there is nowhere else to say it */
    close(file);
}

static const char *library_of(const void *code) {
    Dl_info found;
    return dladdr(code, &found) && found.dli_fname ? basename(found.dli_fname) : "generated code";
}

int unanswered(const char *call) {
    record("unanswered", call);
    return NOT_SUPPORTED;
}

/* The driver's undocumented tables. A CUDA runtime that is linked statically cannot start without them. The compilers
 * and the profiler do without.
 */
int cuGetExportTable(void) {
    const char *caller = library_of(__builtin_return_address(0));
    int does_without = strstr(caller, "nvrtc") || strstr(caller, "nvJitLink") || strstr(caller, "cupti");
    if (!does_without) record("private", caller);
    return NOT_SUPPORTED;
}

static void on_crash(int number) {
    void *frames[3]; /* this handler, the kernel's trampoline, and where it happened */
    record("crash", backtrace(frames, COUNT(frames)) == COUNT(frames) ? library_of(frames[2]) : "unknown code");
    for (size_t i = 0; i < COUNT(crashes); i++) sigaction(crashes[i], &earlier[i], NULL);
    raise(number);
}

void watch_for_crashes(void) {
    void *frame;
    backtrace(&frame, 1); /* its first call loads a library, which a handler must not do */
    struct sigaction action = {.sa_handler = on_crash, .sa_flags = SA_ONSTACK};
    for (size_t i = 0; i < COUNT(crashes); i++) sigaction(crashes[i], &action, &earlier[i]);
}
