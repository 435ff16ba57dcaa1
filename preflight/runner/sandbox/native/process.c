/* Keeping the traps alive: SIGSYS stays handled and unblocked, and each new program loads this library. */
#include "scratch.h"

#include <signal.h>

#define PRELOAD_VARIABLE "LD_PRELOAD="
#define SIGSYS_BIT (1UL << (SIGSYS - 1))

static bool is_same_file(const char *one, const char *other) {
    struct stat first, second;
    if (sys(newfstatat, AT_FDCWD, one, &first, 0) || sys(newfstatat, AT_FDCWD, other, &second, 0)) return false;
    return first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

/* Runs a program with our two variables, even if its caller has emptied the environment. */
long run_program(const struct call *call, long *arguments) {
    struct place place;
    long result = locate_argument(call, arguments, &place);
    if (result) return result;
    const char *typed = (const char *)arguments[0]; /* a script sees it as $0, so it is kept where it leads right */
    const char *program = is_same_file(typed, place.actual) ? typed : place.actual;

    const char **given = (const char **)arguments[2], *libraries = "";
    size_t count = 0, kept = 0;
    while (given && given[count]) count++;
    const char *variables[count + 3];
    for (size_t i = 0; i < count; i++) {
        if (after(given[i], PRELOAD_VARIABLE))
            libraries = after(given[i], PRELOAD_VARIABLE);
        else if (!after(given[i], SETTINGS_VARIABLE))
            variables[kept++] = given[i];
    }
    char preload[sizeof PRELOAD_VARIABLE + strlen(library_path) + 1 + strlen(libraries)];
    strcpy(preload, PRELOAD_VARIABLE);
    if (!strstr(libraries, library_path)) strcat(strcat(preload, library_path), *libraries ? ":" : "");
    variables[kept++] = strcat(preload, libraries);
    variables[kept++] = settings_entry;
    variables[kept] = NULL;
    return sys(execve, program, arguments[1], variables);
}

long set_signal_action(const struct call *call, long *arguments) {
    struct signal_action action;
    if (arguments[1]) {
        action = *(struct signal_action *)arguments[1];
        action.mask &= ~SIGSYS_BIT;
        arguments[1] = (int)arguments[0] == SIGSYS ? 0 : (long)&action;
    }
    return repeat(call, arguments);
}

static long repeat_without_sigsys(const struct call *call, long *arguments, int position) {
    unsigned long mask;
    if (arguments[position]) {
        mask = *(unsigned long *)arguments[position] & ~SIGSYS_BIT;
        arguments[position] = (long)&mask;
    }
    return repeat(call, arguments);
}

long set_signal_mask(const struct call *call, long *arguments) { return repeat_without_sigsys(call, arguments, 1); }

long wait_for_signal(const struct call *call, long *arguments) { return repeat_without_sigsys(call, arguments, 0); }
