/* Static programs, which load no library. A dynamic program is started in the place of one, with its arguments.
 * Before that has run any code of its own, this library maps the static program beside it and jumps there. */
#include "scratch.h"

#include <elf.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#define MOST_SEGMENTS 24

struct image {
    Elf64_Ehdr header;
    Elf64_Phdr segments[MOST_SEGMENTS];
};

char static_program[PATH_BYTES];

static bool read_static_image(long file, struct image *image) {
    Elf64_Ehdr *header = &image->header;
    if (sys(pread64, file, header, sizeof *header, 0) != sizeof *header) return false;
    if (memcmp(header->e_ident, ELFMAG, SELFMAG) || header->e_machine != (Elf64_Half)ARCHITECTURE) return false;
    long size = header->e_phnum * sizeof(Elf64_Phdr);
    if (header->e_phnum > MOST_SEGMENTS || sys(pread64, file, image->segments, size, header->e_phoff) != size)
        return false;
    for (int i = 0; i < header->e_phnum; i++)
        if (image->segments[i].p_type == PT_INTERP) return false;
    return header->e_entry;
}

bool is_static_program(const char *path) {
    struct image image;
    if (strstr(path, "/ld-")) return false; /* the loader, which `ldd` runs, has no loader either */
    long file = sys(openat, AT_FDCWD, path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    bool is_static = read_static_image(file, &image);
    sys(close, file);
    return is_static;
}

static long map(long address, long size, long protection, long flags, long file, long offset) {
    return kernel_without_pass(SYS_mmap, (long[]){address, size, protection, flags | MAP_PRIVATE, file, offset});
}

static Elf64_auxv_t *auxiliary(char **variables, unsigned long type) {
    while (*variables) variables++;
    Elf64_auxv_t *entry = (Elf64_auxv_t *)(variables + 1);
    while (entry->a_type != type) entry++;
    return entry;
}

/* Returns how far the program lies from the addresses that it names, or a negative number. */
static long reserve(const struct image *image, long page) {
    long first = -1, end = 0;
    for (const Elf64_Phdr *segment = image->segments; segment < image->segments + image->header.e_phnum; segment++) {
        if (segment->p_type != PT_LOAD) continue;
        if (first < 0) first = segment->p_vaddr & -page;
        end = segment->p_vaddr + segment->p_memsz;
    }
    long start = map(first, end - first, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return image->header.e_type == ET_EXEC && start != first ? -1 : start - first;
}

static bool map_segment(long file, const Elf64_Phdr *segment, long shift, long page) {
    long start = shift + segment->p_vaddr, lead = start % page, end = start + segment->p_filesz;
    int protection = PROT_READ;
    if (segment->p_flags & PF_W) protection |= PROT_WRITE;
    if (segment->p_flags & PF_X) protection |= PROT_EXEC;
    if (!segment->p_filesz) return true;
    if (map(start - lead, segment->p_filesz + lead, protection, MAP_FIXED, file, segment->p_offset - lead) < 0)
        return false;
    if (segment->p_memsz > segment->p_filesz && (protection & PROT_WRITE)) memset((void *)end, 0, -end & (page - 1));
    if (protection & PROT_EXEC) add_trapped_code(start, end);
    return true;
}

/* Maps the program, and describes it on the stack as the kernel would have. Returns its entry point, or 0. */
long load_static_program(const char *path, char **variables) {
    struct image image;
    long file = sys(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC), page = auxiliary(variables, AT_PAGESZ)->a_un.a_val;
    if (!append(static_program, path) || !read_static_image(file, &image)) return 0;
    long shift = reserve(&image, page);
    if (shift < 0) return 0;
    for (const Elf64_Phdr *segment = image.segments; segment < image.segments + image.header.e_phnum; segment++) {
        if (segment->p_type != PT_LOAD) continue;
        if (!map_segment(file, segment, shift, page)) return 0;
        unsigned long to_headers = image.header.e_phoff - segment->p_offset;
        if (to_headers < segment->p_filesz)
            auxiliary(variables, AT_PHDR)->a_un.a_val = shift + segment->p_vaddr + to_headers;
    }
    sys(close, file);
    sys(prctl, PR_SET_NAME, strrchr(path, '/') + 1);
    auxiliary(variables, AT_PHNUM)->a_un.a_val = image.header.e_phnum;
    auxiliary(variables, AT_BASE)->a_un.a_val = 0;
    return auxiliary(variables, AT_ENTRY)->a_un.a_val = shift + image.header.e_entry;
}
