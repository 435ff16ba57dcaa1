/* Keeps the agent's folder on PYTHONPATH, which job scripts often overwrite: `PYTHONPATH=. python train.py`. */

#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void restore_python_path(void) {
    const char *site = getenv("PREFLIGHT_SITE");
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
