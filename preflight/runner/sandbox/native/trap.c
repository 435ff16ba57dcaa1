/* The seccomp filters, and the handler of the SIGSYS that they raise.
 *
 * The filters are the guarantee: no process can shed them, and they let no call change a file unless this library
 * makes it. A program that does not load the library, such as a static one, is refused or killed when it tries.
 * Reads are trapped only inside this process's libc and loader, as the next program must read before it has a handler.
 */
#include "scratch.h"

#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/personality.h>
#include <sys/prctl.h>

#define LAST_KNOWN_CALL 451 /* later ones, such as fchmodat2, have older forms that callers fall back on */
#define SA_RESTORER 0x04000000
#define SENT_BY_SECCOMP 1
#define CANNOT_PROTECT 125

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define LOAD_HIGH(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field) + 4)
#define SKIP_IF(test, value, count) BPF_JUMP(BPF_JMP | test | BPF_K, value, count, 0)
#define SKIP_UNLESS(test, value, count) BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, count)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)
#define ALLOW RETURN(SECCOMP_RET_ALLOW)
#define REFUSE(error) RETURN(SECCOMP_RET_ERRNO | error)

struct filter {
    unsigned short length;
    struct sock_filter steps[256];
};

#define ADD(filter, ...) add(filter, (struct sock_filter[]){__VA_ARGS__}, COUNT(((struct sock_filter[]){__VA_ARGS__})))

static void add(struct filter *filter, const struct sock_filter *steps, size_t count) {
    memcpy(filter->steps + filter->length, steps, count * sizeof *steps);
    filter->length += count;
}

static void give_up(void) {
    static const char message[] = "preflight: this system does not let a process filter its system calls\n";
    sys(write, 2, message, sizeof message - 1);
    sys(exit_group, CANNOT_PROTECT);
}

static void install(struct filter *filter) {
    struct sock_fprog program = {filter->length, filter->steps};
    if (sys(prctl, PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) give_up();
}

/* Starts a filter that allows all but the chosen calls. The steps that are added next decide on those. */
static void choose(struct filter *filter, bool (*is_chosen)(const struct call *)) {
    unsigned left = 0;
    for (unsigned i = 0; i < call_count; i++) left += is_chosen(&calls[i]);
    ADD(filter, LOAD(nr));
    for (unsigned i = 0; i < call_count; i++) {
        if (!is_chosen(&calls[i])) continue;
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
    ADD(&filter, LOAD(nr), SKIP_UNLESS(BPF_JGT, LAST_KNOWN_CALL, 1), REFUSE(ENOSYS));
    for (unsigned i = 0; i < COUNT(refused); i++) ADD(&filter, SKIP_UNLESS(BPF_JEQ, refused[i], 1), REFUSE(ENOSYS));
    ADD(&filter, ALLOW);
    install(&filter);
}

static bool may_write(const struct call *call) { return call->effect != READS; }

static bool may_read(const struct call *call) { return call->effect != WRITES; }

static void trap_writes(void) {
    struct filter filter = {0};
    choose(&filter, may_write);
    for (const struct call *call = calls; call < calls + call_count; call++) {
        if (call->effect != OPENS) continue;
        unsigned flags = offsetof(struct seccomp_data, args) + call->flags * sizeof(uint64_t);
        ADD(&filter, LOAD(nr), SKIP_UNLESS(BPF_JEQ, call->number, 3), BPF_STMT(BPF_LD | BPF_W | BPF_ABS, flags),
            SKIP_IF(BPF_JSET, WRITE_FLAGS, 1), ALLOW);
    }
    allow_own_calls(&filter);
    /* Code at a low address is a static program's or Go's, which would die of the signal. An error is kinder. */
    ADD(&filter, LOAD_HIGH(instruction_pointer), SKIP_IF(BPF_JGT, 0, 1), REFUSE(EROFS), RETURN(SECCOMP_RET_TRAP));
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
        SKIP_UNLESS(BPF_JGE, (uint32_t)first, 2), SKIP_IF(BPF_JGT, (uint32_t)last, 1), RETURN(SECCOMP_RET_TRAP));
}

static int trap_library(struct dl_phdr_info *library, size_t size __attribute__((unused)), void *filter) {
    const char *name = library->dlpi_name;
    bool is_libc = strstr(name, "/libc.so") || strstr(name, "/libpthread.so");
    bool is_loader = strstr(name, "/ld-linux") && has_random_addresses();
    for (int i = 0; (is_libc || is_loader) && i < library->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
        uint64_t start = library->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_LOAD && (segment->p_flags & PF_X))
            trap_range(filter, start, start + segment->p_memsz);
    }
    return 0;
}

static void trap_reads(void) {
    struct filter filter = {0};
    choose(&filter, may_read);
    allow_own_calls(&filter);
    dl_iterate_phdr(trap_library, &filter);
    ADD(&filter, ALLOW);
    install(&filter);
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

__attribute__((constructor)) static void start(int argc __attribute__((unused)), char **argv __attribute__((unused)),
                                               char **variables) {
    while (*variables && !after(*variables, SETTINGS_VARIABLE)) variables++;
    if (!*variables) return;
    struct signal_action action = {handle, SA_SIGINFO | SA_NODEFER | SA_RESTORER, return_from_signal, 0};
    unsigned long sigsys = 1UL << (SIGSYS - 1);
    if (!read_settings(*variables) || sys(prctl, PR_SET_NO_NEW_PRIVS, 1)) give_up();
    sys(rt_sigaction, SIGSYS, &action, NULL, sizeof action.mask);
    sys(rt_sigprocmask, SIG_UNBLOCK, &sigsys, NULL, sizeof sigsys);
    refuse_unknown_calls();
    trap_writes();
    trap_reads();
}
