/* The calls that give a socket an address, or aim it at one. */
#include "fence.h"

#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <netinet/in.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

#define PATH_START offsetof(struct sockaddr_un, sun_path)

/* DNS and LDAP, and the daemons that look up names and users. CUDA needs NVIDIA's two on some machines. */
static const unsigned short harmless_ports[] = {53, 389, 636};
static const char *const harmless_sockets[] = {
    "/run/nscd/",     "/run/nslcd/",          "/lib/sss/pipes/nss", "/run/systemd/resolve/",     "/run/systemd/userdb/",
    "/run/winbindd/", "/run/samba/winbindd/", "/run/avahi-daemon/", "/run/nvidia-persistenced/",
    "/run/nvidia-fabricmanager/",
};

struct address {
    union {
        sa_family_t family;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
        char bytes[sizeof(struct sockaddr_storage) + 1]; /* a zero always ends the path */
    };
    socklen_t size;
};

static long read_address(const void *given, socklen_t size, struct address *address) {
    if (size < sizeof address->family || size >= sizeof address->bytes) return -EINVAL;
    if (!given) return -EFAULT;
    *address = (struct address){.bytes = "", .size = size};
    memcpy(address->bytes, given, size);
    return 0;
}

static struct address address_of(long socket) {
    struct address address = {.bytes = "", .size = sizeof(struct sockaddr_storage)};
    sys(getsockname, socket, &address, &address.size);
    return address;
}

static int option_of(long socket, int level, int name) {
    int value = -1;
    socklen_t size = sizeof value;
    sys(getsockopt, socket, level, name, &value, &size);
    return value;
}

static bool is_internet(const struct address *address) {
    return address->family == AF_INET || address->family == AF_INET6;
}

static bool is_datagram(long socket) { return option_of(socket, SOL_SOCKET, SO_TYPE) == SOCK_DGRAM; }

static bool has_path(const struct address *address) { return address->family == AF_UNIX && *address->local.sun_path; }

static long set_path(struct address *address, const char *path) {
    if (strlen(path) >= sizeof address->local.sun_path) return -ENAMETOOLONG;
    strcpy(address->local.sun_path, path);
    address->size = sizeof address->local;
    return 0;
}

/* Hosts are compared as IPv6 addresses, in which one of IPv4 is ::ffff:A.B.C.D. */
static struct in6_addr mapped(in_addr_t host) { return (struct in6_addr){.s6_addr32 = {0, 0, htonl(0xffff), host}}; }

static struct in6_addr host_of(const struct address *address) {
    return address->family == AF_INET6 ? address->v6.sin6_addr : mapped(address->v4.sin_addr.s_addr);
}

/* "tcp-PORT-HOST", with the host in hexadecimal. */
static char *internet_key(char *key, long socket, const struct address *address, struct in6_addr host) {
    make_key(key, is_datagram(socket) ? "udp-" : "tcp-", ntohs(address->v4.sin_port));
    char *end = strchr(strcat(key, "-"), 0);
    for (unsigned i = 0; i < sizeof host; i++) {
        *end++ = "0123456789abcdef"[host.s6_addr[i] >> 4];
        *end++ = "0123456789abcdef"[host.s6_addr[i] & 15];
    }
    *end = 0;
    return key;
}

/* A socket with a path is known by its inode, and an abstract one by a hash of its name. */
static char *local_key(char *key, const struct address *address) {
    if (has_path(address)) {
        struct stat status = {0};
        sys(newfstatat, AT_FDCWD, address->local.sun_path, &status, 0);
        add_number(strcat(make_key(key, "unix-", status.st_dev), "-"), status.st_ino);
        return key;
    }
    unsigned long hash = 0;
    for (socklen_t i = PATH_START; i < address->size; i++) hash = hash * 1000003 + address->bytes[i] + 1;
    return make_key(key, "abstract-", hash);
}

static void register_socket(long socket) {
    char key[KEY_BYTES];
    struct address address = address_of(socket);
    if (address.family == AF_UNIX) register_key(local_key(key, &address));
    if (!is_internet(&address)) return;
    struct in6_addr host = host_of(&address);
    register_key(internet_key(key, socket, &address, host));
    if (IN6_IS_ADDR_UNSPECIFIED(&host) && !option_of(socket, IPPROTO_IPV6, IPV6_V6ONLY))
        register_key(internet_key(key, socket, &address, mapped(INADDR_ANY)));
}

/* A route to this machine starts where it ends. Connecting a datagram socket finds the route and sends nothing. */
static bool is_this_machine(const struct address *address) {
    struct in6_addr host = host_of(address);
    if (IN6_IS_ADDR_V4MAPPED(&host) && host.s6_addr[12] == IN_LOOPBACKNET) return true;
    long probe = sys(socket, address->family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool has_route = !sys(connect, probe, address, address->size);
    struct address source = address_of(probe);
    sys(close, probe);
    struct in6_addr source_host = host_of(&source);
    return has_route && IN6_ARE_ADDR_EQUAL(&host, &source_host);
}

static bool is_own_port(long socket, const struct address *address) {
    char key[KEY_BYTES];
    struct in6_addr host = host_of(address), any = IN6ADDR_ANY_INIT, loopback = IN6ADDR_LOOPBACK_INIT;
    if (IN6_IS_ADDR_V4MAPPED(&host)) {
        any = mapped(INADDR_ANY);
        loopback = mapped(htonl(INADDR_LOOPBACK));
    }
    if (IN6_ARE_ADDR_EQUAL(&host, &any)) host = loopback;
    if (is_registered(internet_key(key, socket, address, host))) return true;
    if (!is_registered(internet_key(key, socket, address, any))) return false;
    return IN6_ARE_ADDR_EQUAL(&host, &loopback) || is_this_machine(address);
}

static bool may_reach_port(long socket, const struct address *address) {
    char key[KEY_BYTES];
    struct stat status;
    if (!sys(fstat, socket, &status) && unregister(make_key(key, "pass-", status.st_ino))) return true;
    for (unsigned i = 0; i < COUNT(harmless_ports); i++)
        if (ntohs(address->v4.sin_port) == harmless_ports[i]) return true;
    if (!is_own_port(socket, address)) return false;
    if (is_datagram(socket)) { /* the answer is sent to an address, which must be known by then */
        struct address any = {.bytes = ""};
        any.family = address_of(socket).family;
        sys(bind, socket, &any, sizeof any.v6);
        register_socket(socket);
    }
    return true;
}

static bool may_reach_path(const char *path) {
    if (after(path, "/var/")) path += strlen("/var");
    for (unsigned i = 0; i < COUNT(harmless_sockets); i++)
        if (after(path, harmless_sockets[i])) return true;
    return false;
}

/* Points the address at the socket that stands for it. Returns 0 if that may be reached, 1 if not, or an error. */
static long aim(long socket, struct address *address) {
    char key[KEY_BYTES];
    if (has_path(address)) {
        struct place place;
        long result = locate(AT_FDCWD, address->local.sun_path, true, &place);
        if (!result && !place.exists) result = -ENOENT;
        if (!result && strcmp(place.actual, place.path)) result = set_path(address, place.actual);
        if (result || may_reach_path(place.actual)) return result;
    }
    if (!is_fenced || address->family == AF_NETLINK) return 0;
    if (address->family == AF_UNIX) return !is_registered(local_key(key, address));
    return !(is_internet(address) && may_reach_port(socket, address));
}

static void hold_back_address(const char *kind, long socket, struct address *address) {
    char key[KEY_BYTES];
    if (address->family == AF_UNIX && !has_path(address)) *address->local.sun_path = '@';
    if (address->family == AF_UNIX)
        hold_back(kind, address->local.sun_path);
    else if (is_internet(address))
        hold_back(kind, internet_key(key, socket, address, host_of(address)));
    else
        hold_back(kind, make_key(key, "a socket of family ", address->family));
}

/* An address holds only 107 bytes. So a socket gets a short name beside the lock file, and a placeholder. */
static long bind_to_path(long socket, struct address *address) {
    struct place place;
    struct stat status;
    long result = locate(AT_FDCWD, address->local.sun_path, false, &place);
    if (result) return result;
    if (!place.area->mirror) return sys(bind, socket, address, address->size);
    result = place.exists ? -EADDRINUSE : claim_new_name(&place);
    if (!result) result = sys(fstat, socket, &status);
    if (result) return result;
    char target[PATH_BYTES + KEY_BYTES];
    add_number(strcat(strcpy(target, PLACEHOLDER), lock_path), status.st_ino);
    result = set_path(address, after(target, PLACEHOLDER));
    if (!result) result = sys(bind, socket, address, address->size);
    return result ? result : sys(symlinkat, target, AT_FDCWD, place.actual);
}

long bind_socket(const struct call *call, long *arguments) {
    struct address address;
    long result = read_address((void *)arguments[1], arguments[2], &address);
    if (!result) result = has_path(&address) ? bind_to_path(arguments[0], &address) : repeat(call, arguments);
    if (!result) register_socket(arguments[0]);
    return result;
}

long listen_on_socket(const struct call *call, long *arguments) {
    long result = repeat(call, arguments);
    if (!result) register_socket(arguments[0]); /* without `bind`, it has got a port only now */
    return result;
}

/* Programs connect a datagram socket only to learn this machine's address. It then sends to itself. */
static long connect_to_itself(long socket, const struct address *address) {
    long result = sys(connect, socket, address, address->size);
    if (result) return result;
    struct address own = address_of(socket);
    result = sys(connect, socket, &own, own.size);
    if (result) sys(shutdown, socket, SHUT_RDWR);
    return result;
}

long connect_socket(const struct call *call, long *arguments) {
    struct address address;
    long socket = arguments[0], result = read_address((void *)arguments[1], arguments[2], &address);
    if (result) return result;
    if (address.family == AF_UNSPEC) return repeat(call, arguments); /* this disconnects */
    result = aim(socket, &address);
    if (result <= 0) return result ? result : sys(connect, socket, &address, address.size);
    if (is_internet(&address) && option_of(socket, SOL_SOCKET, SO_PROTOCOL) == IPPROTO_UDP)
        return connect_to_itself(socket, &address);
    hold_back_address("connection", socket, &address);
    return -ECONNREFUSED; /* as from one of the run's own servers that has yet to start */
}

/* Whether a message to the kernel only asks, as for the network's interfaces. */
static bool is_query(long socket, const struct msghdr *message) {
    int protocol = option_of(socket, SOL_SOCKET, SO_PROTOCOL);
    if (protocol != NETLINK_ROUTE) return protocol == NETLINK_SOCK_DIAG || protocol == NETLINK_RDMA;
    if (!message->msg_iovlen || message->msg_iov->iov_len < sizeof(struct nlmsghdr)) return false;
    const struct nlmsghdr *header = message->msg_iov->iov_base;
    return header->nlmsg_type % 4 == RTM_GETLINK % 4; /* each kind of thing has four: new, delete, get and set */
}

static long send_fenced(long socket, struct msghdr message, int flags) {
    struct address address;
    if (!message.msg_name || !message.msg_namelen) return sys(sendmsg, socket, &message, flags);
    long result = read_address(message.msg_name, message.msg_namelen, &address);
    if (!result) result = aim(socket, &address);
    if (result < 0) return result;
    if (!result && (address.family != AF_NETLINK || is_query(socket, &message))) {
        message.msg_name = &address;
        message.msg_namelen = address.size;
        return sys(sendmsg, socket, &message, flags);
    }
    if (address.family == AF_NETLINK) return change_machine(NULL, NULL);
    hold_back_address("datagram", socket, &address);
    if (!is_datagram(socket)) return -EPERM;
    long size = 0; /* a datagram may always be lost */
    for (size_t i = 0; i < message.msg_iovlen; i++) size += message.msg_iov[i].iov_len;
    return size;
}

/* It is repeated as `sendmsg`, since its sixth argument leaves no room for the pass. */
long send_to(const struct call *call __attribute__((unused)), long *arguments) {
    struct iovec data = {(void *)arguments[1], arguments[2]};
    struct msghdr message = {.msg_name = (void *)arguments[4], .msg_namelen = arguments[5]};
    message.msg_iov = &data;
    message.msg_iovlen = 1;
    return send_fenced(arguments[0], message, arguments[3]);
}

long send_message(const struct call *call __attribute__((unused)), long *arguments) {
    return arguments[1] ? send_fenced(arguments[0], *(struct msghdr *)arguments[1], arguments[2]) : -EFAULT;
}

long send_messages(const struct call *call __attribute__((unused)), long *arguments) {
    struct mmsghdr *messages = (struct mmsghdr *)arguments[1];
    unsigned sent = 0;
    for (; sent < (unsigned)arguments[2]; sent++) {
        long result = send_fenced(arguments[0], messages[sent].msg_hdr, arguments[3]);
        if (result < 0) return sent ? sent : result;
        messages[sent].msg_len = result;
    }
    return sent;
}
