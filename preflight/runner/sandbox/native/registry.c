/* What the processes of a run tell each other and preflight, through files in the run's own folder. */
#include "fence.h"

/* Appends the digits to a text that has room for them. */
void add_number(char *text, unsigned long number) {
    char digits[24] = "", *first = digits + sizeof digits - 1;
    do *--first = '0' + number % 10;
    while (number /= 10);
    strcat(text, first);
}

char *make_key(char *key, const char *kind, unsigned long number) {
    add_number(strcpy(key, kind), number);
    return key;
}

static const char *own_path(char *path, const char *folder, const char *name) {
    *path = 0;
    return append(path, own_folder) && append(path, folder) && append(path, name) ? path : "";
}

void register_key(const char *key) {
    char path[PATH_BYTES];
    sys(close, sys(openat, AT_FDCWD, own_path(path, "/registry/", key), O_CREAT | O_CLOEXEC, S_IRUSR));
}

bool is_registered(const char *key) {
    char path[PATH_BYTES];
    return type_of(own_path(path, "/registry/", key));
}

/* Removes a key, and says whether it was there. */
bool unregister(const char *key) {
    char path[PATH_BYTES];
    return !sys(unlinkat, AT_FDCWD, own_path(path, "/registry/", key), 0);
}

/* Each record ends with a zero byte. */
void append_to_log(const char *name, const char *record) {
    char path[PATH_BYTES];
    int flags = O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC;
    long log = sys(openat, AT_FDCWD, own_path(path, "/", name), flags, S_IRUSR | S_IWUSR);
    sys(write, log, record, strlen(record) + 1);
    sys(close, log);
}

void hold_back(const char *kind, const char *target) {
    char record[PATH_BYTES];
    append(strcat(strcpy(record, kind), " "), target);
    append_to_log("held", record);
}
