/* From a path as the program sees it to the file that stands for it. Nothing here changes a file. */
#include "fence.h"

#define MOST_AREAS 32
#define MOST_LINKS 40

const char *settings_entry, *library_path, *lock_path, *own_folder;
unsigned long run_number;
bool is_fenced, diverts_writes;

static struct area areas[MOST_AREAS]; /* deepest root first; the last is "/" */
static unsigned area_count;

static char *take_line(char **text) {
    char *line = *text, *end = strchrnul(line, '\n');
    *text = *end ? end + 1 : end;
    *end = 0;
    return line;
}

/* Reads the variable's lines: this library, the lock file, the run's own folder, its number, 1 if it is fenced, and
 * then a root and a mirror for each area. */
bool read_settings(const char *entry) {
    static char whole[8 * PATH_BYTES], lines[sizeof whole]; /* copied, as setproctitle overwrites the environment */
    if (strlen(entry) >= sizeof whole) return false;
    settings_entry = strcpy(whole, entry);
    char *text = strcpy(lines, after(entry, SETTINGS_VARIABLE));
    library_path = take_line(&text);
    lock_path = take_line(&text);
    own_folder = take_line(&text);
    run_number = number_in(take_line(&text));
    is_fenced = number_in(take_line(&text));
    for (; *text && area_count < MOST_AREAS; area_count++) {
        const char *root = take_line(&text), *mirror = take_line(&text);
        areas[area_count] = (struct area){strcmp(root, "/") ? root : "", *mirror ? mirror : NULL};
    }
    if (!area_count || *areas[area_count - 1].root) return false;
    diverts_writes = areas[area_count - 1].mirror;
    return true;
}

/* Adds to a buffer of PATH_BYTES, and says whether it fitted. */
bool append(char *path, const char *tail) {
    if (strlen(path) + strlen(tail) >= PATH_BYTES) return false;
    strcat(path, tail);
    return true;
}

/* What follows the prefix, or NULL if the text starts otherwise. */
const char *after(const char *text, const char *prefix) {
    size_t length = strlen(prefix);
    return strncmp(text, prefix, length) ? NULL : text + length;
}

/* The number with which a text starts, or 0. */
unsigned long number_in(const char *text) {
    unsigned long number = 0;
    for (; *text >= '0' && *text <= '9'; text++) number = number * 10 + *text - '0';
    return number;
}

static const char *inside(const char *path, const char *folder) {
    const char *rest = after(path, folder);
    return rest && (*rest == '/' || !*rest) ? rest : NULL;
}

long read_link(const char *path, char *target) {
    long length = sys(readlinkat, AT_FDCWD, path, target, PATH_BYTES);
    if (length == PATH_BYTES) return -ENAMETOOLONG;
    if (length >= 0) target[length] = 0;
    return length;
}

/* The S_IFMT bits of a path, or 0 if it is missing. */
mode_t type_of(const char *path) {
    struct stat status;
    return sys(newfstatat, AT_FDCWD, path, &status, AT_SYMLINK_NOFOLLOW) ? 0 : status.st_mode & S_IFMT;
}

long descriptor_path(int descriptor, char *path) {
    if (descriptor == AT_FDCWD) return sys(getcwd, path, PATH_BYTES);
    if (descriptor < 0) return -EBADF;
    char link[KEY_BYTES];
    long length = read_link(make_key(link, "/proc/self/fd/", descriptor), path);
    return length == -ENOENT ? -EBADF : length;
}

/* Whether the kernel's name for an open file is no path: "pipe:[7]", or a file that has been deleted. */
static bool is_nameless(const char *name) {
    const char *last_word = strrchr(name, ' ');
    return (*name != '/' && strchr(name, ':')) || (last_word && !strcmp(last_word, " (deleted)"));
}

/* Whether the kernel's name for an open file is that of a file which must not change. */
bool is_real_path(const char *path) {
    if (is_nameless(path)) return false;
    for (unsigned i = 0; i < area_count; i++)
        if (areas[i].mirror && inside(path, areas[i].mirror)) return false;
    for (unsigned i = 0; i < area_count; i++)
        if (inside(path, areas[i].root)) return areas[i].mirror;
    return true;
}

/* Turns a path in scratch space into the one that the program knows. */
void hide_mirror(char *path) {
    for (unsigned i = 0; i < area_count; i++) {
        const char *rest = areas[i].mirror ? inside(path, areas[i].mirror) : NULL;
        if (!rest) continue;
        size_t root_length = strlen(areas[i].root); /* a mirror's path is never shorter than its root's */
        memmove(path + root_length, rest, strlen(rest) + 1);
        memcpy(path, areas[i].root, root_length);
        if (!*path) strcpy(path, "/");
        return;
    }
}

/* Finds the real path for which a slot in scratch space stands. False if it has its own content, or was deleted. */
bool origin_of(const char *slot, char *origin) {
    const char *name = strrchr(slot, '/') + 1;
    long length = read_link(slot, origin);
    if (length == -ENOENT) {
        strcpy(origin, slot)[name - slot] = 0;
        if (append(origin, REST)) length = read_link(origin, origin);
        if (length < 0) length = read_link(slot, origin); /* the folder may have been completed meanwhile */
    }
    const char *target = length > 0 ? after(origin, PLACEHOLDER) : NULL;
    if (!target) return false;
    bool has_same_name = origin[length - 1] == '/';
    memmove(origin, target, strlen(target) + 1);
    return !has_same_name || append(origin, name);
}

static void enter_area(struct place *place, const struct area *area) {
    place->area = area;
    place->in_scratch = area->mirror;
    strcpy(place->path, area->root);
    strcpy(place->actual, area->mirror ? area->mirror : area->root);
}

/* Moves one name down, which `buffer` holds with its leading slash and is then overwritten. */
static bool descend(struct place *place, char *buffer) {
    if (!append(place->path, buffer) || !append(place->actual, buffer)) return false;
    for (unsigned i = 0; i < area_count; i++) {
        if (!strcmp(place->path, areas[i].root) || (areas[i].mirror && !strcmp(place->path, areas[i].mirror))) {
            enter_area(place, &areas[i]);
            return true;
        }
    }
    if (place->in_scratch && origin_of(place->actual, buffer)) {
        strcpy(place->actual, buffer);
        place->in_scratch = false;
    }
    return true;
}

/* Replaces the last name of the place by a link's target, and puts the whole path to walk in `pending`. */
static long redirect(struct place *place, const char *target, const char *rest, char *pending) {
    char *slash = strrchr(place->path, '/');
    if (!slash || *target == '/') slash = place->path;
    strcpy(slash, "/");
    if (!append(place->path, target) || !append(place->path, rest)) return -ENAMETOOLONG;
    strcpy(pending, place->path);
    return 1;
}

/* Walks an absolute path. Returns 0 at its end, or 1 if a link or ".." has rewritten it. */
static long walk(char *pending, bool follow, int *links, struct place *place) {
    char buffer[PATH_BYTES];
    enter_area(place, &areas[area_count - 1]);
    place->exists = true;
    for (const char *rest = pending; *(rest += strspn(rest, "/"));) {
        size_t length = strcspn(rest, "/");
        memcpy(buffer, rest - 1, length + 1);
        buffer[length + 1] = 0;
        rest += length;
        if (!strcmp(buffer, "/.")) continue;
        if (!strcmp(buffer, "/..")) return redirect(place, ".", rest, pending);
        if (!descend(place, buffer)) return -ENAMETOOLONG;
        bool is_last = !rest[strspn(rest, "/")];
        long result = read_link(place->actual, buffer);
        place->exists = result != -ENOENT;
        if (result == -EINVAL || (is_last && !place->exists)) continue;
        if (result < 0) return result;
        if ((is_last && !follow && !*rest) || (inside(place->path, "/proc") && is_nameless(buffer))) continue;
        if (++*links > MOST_LINKS) return -ELOOP;
        return redirect(place, buffer, rest, pending);
    }
    return 0;
}

/* Finds a path as openat would. Only its last name may be missing. */
long locate(int folder, const char *name, bool follow, struct place *place) {
    char pending[PATH_BYTES] = "";
    if (!name) return -EFAULT;
    if (!*name) return -ENOENT;
    if (follow && *static_program && !strcmp(name, "/proc/self/exe")) name = static_program;
    long result = *name == '/' ? 0 : descriptor_path(folder, pending);
    if (result < 0) return result;
    if (*pending && *pending != '/') return -ENOTDIR;
    if (!append(pending, "/") || !append(pending, name)) return -ENAMETOOLONG;
    int links = 0;
    do result = walk(pending, follow, &links, place);
    while (result > 0);
    if (result) return result;
    if (!*place->path) strcpy(place->path, "/");
    bool must_be_folder = place->exists && name[strlen(name) - 1] == '/';
    return must_be_folder && type_of(place->actual) == S_IFREG ? -ENOTDIR : 0;
}
