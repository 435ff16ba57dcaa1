/* System calls that the filters let through.
 *
 * The library never calls the kernel through libc, whose calls it traps. Its own calls carry a pass in their sixth
 * argument, so a trapped call that uses that one is repeated in another form. The pass depends on the address of the
 * call, so one that is left over in the register is worthless anywhere else.
 */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <stdbool.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <ucontext.h>

#define PASS 0x70726566L
#define ARGUMENTS 6

/* Calls the kernel. Missing arguments are 0, and a failure is a negative errno. */
#define sys(name, ...) SYS_PADDED(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0)
#define SYS_PADDED(number, a, b, c, d, e, ...) kernel(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e))

/* The kernel's struct sigaction, which is not libc's. */
struct signal_action {
    void *handler;
    unsigned long flags;
    void *restorer;
    unsigned long mask;
};

#if defined(__x86_64__)
#define ARCHITECTURE AUDIT_ARCH_X86_64
#define RETURN_FROM_SIGNAL "movq $15, %rax\n syscall"

static inline long kernel(long number, long a, long b, long c, long d, long e) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e;
    __asm__ volatile("lea 1f(%%rip), %%r9\n xor %[pass], %%r9\n syscall\n 1:"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), [pass] "i"(PASS)
                     : "rcx", "r9", "r11", "cc", "memory");
    return number;
}

static inline long kernel_without_pass(long number, const long *arguments) {
    register long r10 __asm__("r10") = arguments[3], r8 __asm__("r8") = arguments[4], r9 __asm__("r9") = arguments[5];
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(arguments[0]), "S"(arguments[1]), "d"(arguments[2]), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "cc", "memory");
    return number;
}

/* Starts a program as the kernel does: on its first stack, and with no function to call at its exit. */
static inline void jump(long entry, void *stack) {
    __asm__ volatile("mov %1, %%rsp\n jmp *%0" : : "a"(entry), "S"(stack), "d"(0) : "memory");
}

static inline long get_argument(const ucontext_t *context, int index) {
    static const int registers[ARGUMENTS] = {REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8, REG_R9};
    return context->uc_mcontext.gregs[registers[index]];
}

static inline void set_result(ucontext_t *context, long result) { context->uc_mcontext.gregs[REG_RAX] = result; }

#elif defined(__aarch64__)
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#define RETURN_FROM_SIGNAL "mov x8, #139\n svc #0"

static inline long kernel(long number, long a, long b, long c, long d, long e) {
    register long x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x8 __asm__("x8") = number;
    __asm__ volatile("adr x5, 1f\n eor x5, x5, %[pass]\n svc #0\n 1:"
                     : "+r"(x0)
                     : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x8), [pass] "r"(PASS)
                     : "x5", "memory");
    return x0;
}

static inline long kernel_without_pass(long number, const long *arguments) {
    register long x0 __asm__("x0") = arguments[0], x1 __asm__("x1") = arguments[1], x2 __asm__("x2") = arguments[2];
    register long x3 __asm__("x3") = arguments[3], x4 __asm__("x4") = arguments[4], x5 __asm__("x5") = arguments[5];
    register long x8 __asm__("x8") = number;
    __asm__ volatile("svc #0" : "+r"(x0) : "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5), "r"(x8) : "memory");
    return x0;
}

static inline void jump(long entry, void *stack) {
    __asm__ volatile("mov sp, %1\n mov x0, #0\n br %0" : : "r"(entry), "r"(stack) : "x0", "memory");
}

static inline long get_argument(const ucontext_t *context, int index) { return context->uc_mcontext.regs[index]; }

static inline void set_result(ucontext_t *context, long result) { context->uc_mcontext.regs[0] = result; }

#else
#error "only x86-64 and AArch64 are supported"
#endif
