/* Keeping the traps alive: SIGSYS stays handled and unblocked, and each new program loads this library. */
#include "scratch.h"

#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

#define PRELOAD_VARIABLE "LD_PRELOAD="
#define CARRIER "/bin/sh" /* of static programs; any dynamic one would do */
#define SHEBANG_BYTES 256
#define SIGSYS_BIT (1UL << (SIGSYS - 1))

static bool is_same_file(const char *one, const char *other) {
    struct stat first, second;
    if (sys(newfstatat, AT_FDCWD, one, &first, 0) || sys(newfstatat, AT_FDCWD, other, &second, 0)) return false;
    return first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

static size_t length_of(const char **list) {
    size_t count = 0;
    while (list && list[count]) count++;
    return count;
}

/* Runs a program with our variables, even if its caller has emptied the environment. */
static long execute(const char *typed, const char *actual, const char **words, const char **given) {
    const char *program = is_same_file(typed, actual) ? typed : actual; /* a script sees it as $0 */
    const char *libraries = "";
    size_t count = length_of(given), kept = 0;
    const char *variables[count + 4];
    for (size_t i = 0; i < count; i++) {
        if (after(given[i], PRELOAD_VARIABLE))
            libraries = after(given[i], PRELOAD_VARIABLE);
        else if (!after(given[i], SETTINGS_VARIABLE) && !after(given[i], STATIC_VARIABLE))
            variables[kept++] = given[i];
    }
    char preload[sizeof PRELOAD_VARIABLE + strlen(library_path) + 1 + strlen(libraries)];
    strcpy(preload, PRELOAD_VARIABLE);
    if (!strstr(libraries, library_path)) strcat(strcat(preload, library_path), *libraries ? ":" : "");
    variables[kept++] = strcat(preload, libraries);
    variables[kept++] = settings_entry;
    char carried[sizeof STATIC_VARIABLE + strlen(actual)];
    if (!sys(faccessat, AT_FDCWD, actual, X_OK) && is_static_program(actual)) {
        variables[kept++] = strcat(strcpy(carried, STATIC_VARIABLE), actual);
        program = CARRIER;
    }
    variables[kept] = NULL;
    return sys(execve, program, words, variables);
}

/* Reads a script's first line into `line`. Returns its interpreter, and sets `option` to the rest; or returns NULL. */
static char *interpreter_of(const char *path, char *line, char **option) {
    if (sys(faccessat, AT_FDCWD, path, X_OK)) return NULL;
    long file = sys(openat, AT_FDCWD, path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    long size = sys(read, file, line, SHEBANG_BYTES - 1);
    sys(close, file);
    if (size < 2 || memcmp(line, "#!", 2)) return NULL;
    line[size] = 0;
    char *end = strchrnul(line, '\n');
    while (end[-1] == ' ' || end[-1] == '\t') end--;
    *end = 0;
    char *interpreter = line + 2 + strspn(line + 2, " \t");
    end = interpreter + strcspn(interpreter, " \t");
    *option = end + strspn(end, " \t");
    *end = 0;
    return interpreter;
}

/* The kernel would not find a script's interpreter in scratch space, as in an environment that the job has made. */
long run_program(const struct call *call, long *arguments) {
    struct place place;
    char line[SHEBANG_BYTES], *option;
    const char *typed = (const char *)arguments[0];
    const char **words = (const char **)arguments[1], **variables = (const char **)arguments[2];
    long result = locate_argument(call, arguments, &place);
    if (result) return result;
    const char *interpreter = interpreter_of(place.actual, line, &option);
    size_t count = length_of(words), added = 0;
    if (!interpreter || !count) return execute(typed, place.actual, words, variables);
    if ((result = locate(AT_FDCWD, interpreter, true, &place))) return result;
    if (is_same_file(interpreter, place.actual) && !is_static_program(place.actual)) {
        result = locate_argument(call, arguments, &place);
        return result ? result : execute(typed, place.actual, words, variables);
    }
    const char *longer[count + 3];
    longer[added++] = interpreter;
    if (*option) longer[added++] = option;
    longer[added++] = typed;
    memcpy(longer + added, words + 1, count * sizeof *words);
    return execute(interpreter, place.actual, longer, variables);
}

__attribute__((noinline)) static const char *library_to_load(const char *name) {
    static __thread char actual[PATH_BYTES];
    struct place place;
    if (traps_loader || !diverts_writes || !name || !strchr(name, '/')) return name;
    if (locate(AT_FDCWD, name, true, &place) || !place.exists || !strcmp(place.actual, place.path)) return name;
    return strcpy(actual, place.actual);
}

/* Finds a library that the job has built, where the loader's calls cannot be trapped. It must end in a tail call,
 * since the loader searches along the paths of its caller. */
void *dlopen(const char *name, int flags) {
    static void *(*next)(const char *, int);
    if (!next) next = dlsym(RTLD_NEXT, "dlopen");
    return next(library_to_load(name), flags);
}

long set_signal_action(const struct call *call, long *arguments) {
    struct signal_action action;
    if (arguments[1]) {
        action = *(struct signal_action *)arguments[1];
        action.mask &= ~SIGSYS_BIT;
        arguments[1] = (long)&action;
    }
    if ((int)arguments[0] == SIGSEGV && handles_faults) {
        if (arguments[2]) *(struct signal_action *)arguments[2] = programs_fault_action;
        if (arguments[1]) programs_fault_action = action;
        return 0;
    }
    if (arguments[1] && (int)arguments[0] == SIGSYS) {
        handle_traps(action.flags & SA_ONSTACK); /* Go asks for this, as its own stacks are too small for a handler */
        arguments[1] = 0;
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
