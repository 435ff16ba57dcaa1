/* Keeps the agent's folder on PYTHONPATH, which job scripts often overwrite: `PYTHONPATH=. python train.py`.
 * Python ignores that variable under -E and -I, so those are replaced by other means to the same end. */

#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define KEPT "PREFLIGHT_KEPT_" /* before the name of a variable that `sitecustomize` gives back to the script */

/* Swaps -E and -I for -B and -s. Returns the stricter of the letters that it found, or 0. */
static char drop_isolation(char **words) {
    char found = 0;
    for (; *words && **words == '-' && (*words)[1] != '-'; words++) {
        char *letter = *words + 1;
        for (; *letter && !strchr("cmWX", *letter); letter++) {
            if (*letter != 'E' && *letter != 'I') continue;
            if (found != 'I') found = *letter;
            *letter = *letter == 'I' ? 's' : 'B';
        }
        if (*letter == 'c' || *letter == 'm') break;
        if (*letter && !letter[1] && words[1]) words++; /* the next word is its value */
    }
    return found;
}

static void hide_python_variables(void) {
    for (char **variable = environ; *variable; variable++) {
        char *hidden;
        int is_ours = !strncmp(*variable, "PYTHONUNBUFFERED=", 17);
        if (!strncmp(*variable, "PYTHON", 6) && !is_ours && asprintf(&hidden, KEPT "%s", *variable) >= 0)
            *variable = hidden;
    }
}

__attribute__((constructor)) static void restore_python_path(int count, char **words) {
    const char *site = getenv("PREFLIGHT_SITE");
    char isolation = site && count && !strncmp(basename(*words), "python", 6) ? drop_isolation(words + 1) : 0;
    if (isolation) hide_python_variables();
    if (isolation == 'I') {
        setenv(KEPT "PYTHONSAFEPATH", "", 0);
        setenv("PYTHONSAFEPATH", "1", 1);
    }
    const char *path = getenv("PYTHONPATH");
    char *joined;

    if (!site || (path && strncmp(path, site, strlen(site)) == 0)) {
        return;
    }
    if (!path || !*path) {
        setenv("PYTHONPATH", site, 1);
    } else if (asprintf(&joined, "%s:%s", site, path) >= 0) {
        setenv("PYTHONPATH", joined, 1);
        free(joined);
    }
}
