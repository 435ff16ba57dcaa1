/* The seccomp filters, and the handler of the SIGSYS that they raise.
 *
 * The filters are the guarantee: no process can shed them, and they let no call change a file or reach out of the run
 * unless this library makes it. A program that has somehow not loaded the library is killed when it tries. Reads are
 * trapped only in this process's program, libc and loader, as the next program must read before it has a handler.
 */
#include "fence.h"

#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/prctl.h>

#define LAST_KNOWN_CALL 451 /* later ones, such as fchmodat2, have older forms that callers fall back on */
#define SA_RESTORER 0x04000000
#define SENT_BY_SECCOMP 1
#define CANNOT_PROTECT 125
#define MOST_RANGES 12

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define LOAD_HIGH(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field) + 4)
#define LOAD_ARGUMENT(position, half) \
    BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + (position) * 8 + (half) * 4)
#define SKIP_IF(test, value, count) BPF_JUMP(BPF_JMP | test | BPF_K, value, count, 0)
#define SKIP_UNLESS(test, value, count) BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, count)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)
#define ALLOW RETURN(SECCOMP_RET_ALLOW)
#define TRAP RETURN(SECCOMP_RET_TRAP)
#define REFUSE(error) RETURN(SECCOMP_RET_ERRNO | error)

struct filter {
    unsigned short length;
    struct sock_filter steps[256];
};

bool traps_loader;

static struct range {
    uint64_t first, last;
} trapped_code[MOST_RANGES];
static unsigned range_count;

#define ADD(filter, ...) add(filter, (struct sock_filter[]){__VA_ARGS__}, COUNT(((struct sock_filter[]){__VA_ARGS__})))

static void add(struct filter *filter, const struct sock_filter *steps, size_t count) {
    memcpy(filter->steps + filter->length, steps, count * sizeof *steps);
    filter->length += count;
}

static void give_up(const char *message) {
    sys(write, 2, message, strlen(message));
    sys(exit_group, CANNOT_PROTECT);
}

static void install(struct filter *filter) {
    struct sock_fprog program = {filter->length, filter->steps};
    if (sys(prctl, PR_SET_NO_NEW_PRIVS, 1) || sys(prctl, PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
        give_up("preflight: this system does not let a process filter its system calls\n");
}

/* Starts a filter that allows all but the calls with these effects. The steps that are added next decide on those. */
static void choose(struct filter *filter, int effects) {
    unsigned left = 0;
    for (unsigned i = 0; i < call_count; i++) left += (calls[i].effect & effects) != 0;
    ADD(filter, LOAD(nr));
    for (unsigned i = 0; i < call_count; i++) {
        if (!(calls[i].effect & effects)) continue;
        ADD(filter, SKIP_IF(BPF_JEQ, calls[i].number, left));
        left--;
    }
    ADD(filter, ALLOW);
}

static void allow_own_calls(struct filter *filter) {
    ADD(filter, LOAD(instruction_pointer), BPF_STMT(BPF_MISC | BPF_TAX, 0), LOAD(args[5]),
        BPF_STMT(BPF_ALU | BPF_XOR | BPF_X, 0), SKIP_UNLESS(BPF_JEQ, PASS, 1), ALLOW);
}

/* Refuses the ways round the other filters, as an old kernel would. */
static void refuse_unknown_calls(void) {
    static const int refused[] = {
        425, /* io_uring_setup */
        435, /* clone3, with which posix_spawn would drop the handler */
        437, /* openat2 */
        SYS_open_by_handle_at, SYS_chroot, SYS_pivot_root, SYS_mount,
    };
    struct filter filter = {0};
    ADD(&filter, LOAD(arch), SKIP_IF(BPF_JEQ, ARCHITECTURE, 1), REFUSE(ENOSYS));
    ADD(&filter, LOAD(nr), SKIP_IF(BPF_JGT, LAST_KNOWN_CALL, COUNT(refused) + 1));
    for (unsigned i = 0; i < COUNT(refused); i++) ADD(&filter, SKIP_IF(BPF_JEQ, refused[i], COUNT(refused) - i));
    ADD(&filter, ALLOW, REFUSE(ENOSYS));
    install(&filter);
}

/* Traps what no code may do unchecked, in this program or any that it starts. */
static void trap_everywhere(void) {
    struct filter filter = {0};
    int effects = NAMES_SOCKET;
    if (diverts_writes) effects |= WRITES | OPENS;
    if (is_fenced) effects |= REACHES_OUT | MAY_REACH_OUT;
    choose(&filter, effects);
    for (const struct call *call = calls; call < calls + call_count; call++) {
        if (call->effect == OPENS)
            ADD(&filter, LOAD(nr), SKIP_UNLESS(BPF_JEQ, call->number, 3), LOAD_ARGUMENT(call->flags, 0),
                SKIP_IF(BPF_JSET, WRITE_FLAGS, 1), ALLOW);
        if (call->effect == MAY_REACH_OUT)
            ADD(&filter, LOAD(nr), SKIP_UNLESS(BPF_JEQ, call->number, 5), LOAD_ARGUMENT(call->flags, 0),
                SKIP_UNLESS(BPF_JEQ, 0, 3), LOAD_ARGUMENT(call->flags, 1), SKIP_UNLESS(BPF_JEQ, 0, 1), ALLOW);
    }
    allow_own_calls(&filter);
    ADD(&filter, TRAP);
    install(&filter);
}

/* Without random addresses, the next program's loader lies where this one's does, and must not be trapped. */
static bool has_random_addresses(void) {
    char setting = '0';
    long file = sys(openat, AT_FDCWD, "/proc/sys/kernel/randomize_va_space", O_RDONLY | O_CLOEXEC);
    sys(read, file, &setting, 1);
    sys(close, file);
    return setting != '0' && !(sys(personality, 0xffffffff) & ADDR_NO_RANDOMIZE);
}

static void trap_range(struct filter *filter, uint64_t first, uint64_t last) {
    if (first >> 32 != last >> 32) { /* a filter compares 32 bits at a time */
        trap_range(filter, first, first | UINT32_MAX);
        first = (first | UINT32_MAX) + 1;
    }
    ADD(filter, LOAD_HIGH(instruction_pointer), SKIP_UNLESS(BPF_JEQ, first >> 32, 4), LOAD(instruction_pointer),
        SKIP_UNLESS(BPF_JGE, (uint32_t)first, 2), SKIP_IF(BPF_JGT, (uint32_t)last, 1), TRAP);
}

void add_trapped_code(unsigned long first, unsigned long last) {
    if (range_count < MOST_RANGES) trapped_code[range_count++] = (struct range){first, last};
}

/* The program itself has no name here. If it is written in Go, it calls the kernel without libc. */
static int add_library(struct dl_phdr_info *library, size_t size __attribute__((unused)),
                       void *data __attribute__((unused))) {
    const char *name = library->dlpi_name;
    bool calls_kernel = !*name || strstr(name, "/libc.so") || strstr(name, "/libpthread.so");
    if (!calls_kernel && !(traps_loader && strstr(name, "/ld-linux"))) return 0;
    for (int i = 0; i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uint64_t start = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD && (segment->p_flags & PF_X)) add_trapped_code(start, start + segment->p_memsz);
    }
    return 0;
}

static void trap_own_code(struct filter *filter) {
    allow_own_calls(filter);
    for (unsigned i = 0; i < range_count; i++) trap_range(filter, trapped_code[i].first, trapped_code[i].last);
    ADD(filter, ALLOW);
}

static void trap_reads(void) {
    struct filter filter = {0};
    choose(&filter, OPENS | SHEDS_TRAPS | (diverts_writes ? READS : 0));
    trap_own_code(&filter);
    install(&filter);
}

/* Traps writes through descriptors in all threads, and says whether it could. Few processes need this. */
bool trap_updates(void) {
    static long trapped_in; /* a process, and not a flag, as a child of vfork shares it */
    if (trapped_in == sys(getpid, 0)) return true;
    struct filter filter = {0};
    choose(&filter, UPDATES);
    ADD(&filter, SKIP_UNLESS(BPF_JEQ, SYS_mmap, 5), LOAD_ARGUMENT(2, 0), SKIP_UNLESS(BPF_JSET, PROT_WRITE, 2),
        LOAD_ARGUMENT(3, 0), SKIP_IF(BPF_JSET, MAP_SHARED, 1), ALLOW);
    trap_own_code(&filter);
    struct sock_fprog program = {filter.length, filter.steps};
    if (sys(seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &program)) return false;
    trapped_in = sys(getpid, 0);
    return true;
}

static void handle(int signal, siginfo_t *cause, ucontext_t *context) {
    if (cause->si_code != SENT_BY_SECCOMP) sys(exit_group, 128 + signal);
    long arguments[ARGUMENTS], result = -ENOSYS;
    for (int i = 0; i < ARGUMENTS; i++) arguments[i] = get_argument(context, i);
    for (const struct call *call = calls; call < calls + call_count; call++)
        if (call->number == cause->si_syscall) result = call->emulate(call, arguments);
    if (cause->si_syscall == SYS_rt_sigprocmask) /* or returning would bring the old mask back */
        sys(rt_sigprocmask, SIG_BLOCK, NULL, &context->uc_sigmask, sizeof(unsigned long));
    set_result(context, result);
}

/* Unwinders know a signal's frame by these instructions, once the `nop` has parted them from any function. */
void return_from_signal(void);
__asm__(".text\n nop\n return_from_signal: " RETURN_FROM_SIGNAL);

void set_handler(int signal, void *handler, unsigned long flags, struct signal_action *old) {
    struct signal_action action = {handler, flags | SA_SIGINFO | SA_NODEFER | SA_RESTORER, return_from_signal, 0};
    sys(rt_sigaction, signal, &action, old, sizeof action.mask);
}

void handle_traps(unsigned long flags) { set_handler(SIGSYS, handle, flags, NULL); }

static const char *find_variable(char **variables, const char *prefix) {
    while (*variables && !after(*variables, prefix)) variables++;
    return *variables;
}

__attribute__((constructor)) static void start(int argc __attribute__((unused)), char **argv, char **variables) {
    const char *settings = find_variable(variables, SETTINGS_VARIABLE);
    const char *carried = find_variable(variables, STATIC_VARIABLE);
    if (!settings) return;
    if (!read_settings(settings)) give_up("preflight: the paths of the sandbox's folders are too long\n");
    unsigned long sigsys = 1UL << (SIGSYS - 1);
    handle_traps(0);
    sys(rt_sigprocmask, SIG_UNBLOCK, &sigsys, NULL, sizeof sigsys);
    if (!is_own_process(0)) { /* otherwise it has inherited these */
        refuse_unknown_calls();
        trap_everywhere();
        if (!mark_own_process()) give_up("preflight: this system does not let a process set its limits\n");
    }
    long entry = carried ? load_static_program(after(carried, STATIC_VARIABLE), variables) : 0;
    if (carried && !entry) give_up("preflight: this static program cannot be loaded into the sandbox\n");
    traps_loader = has_random_addresses();
    dl_iterate_phdr(add_library, NULL);
    trap_reads();
    if (entry) jump(entry, argv - 1);
}
