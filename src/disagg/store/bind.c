/* Preloaded into a Mooncake client's process, so that its ports open on one address.
 *
 * Mooncake binds its handshake and data ports to the wildcard address, and has no setting for that: MC_TCP_BIND_ADDRESS
 * changes only the address that it advertises. This bind() stands in front of libc's, and replaces a wildcard before
 * the kernel sees it. It is a plain shared library, not a Python module.
 */

#include <arpa/inet.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

/* What a wildcard becomes. An IPv4 address is held in its mapped form, which is how an IPv6 socket binds to it. */
static struct in6_addr chosen = IN6ADDR_LOOPBACK_INIT;

/* `host` is an IPv6 address, or ::ffff:a.b.c.d. Returns 0, or -1 if it is neither. */
EXPORTED int disagg_listen_only_on(const char *host) {
    return inet_pton(AF_INET6, host, &chosen) == 1 ? 0 : -1;
}

static struct in_addr chosen_ipv4(void) {
    struct in_addr address = {.s_addr = htonl(INADDR_LOOPBACK)};
    if (IN6_IS_ADDR_V4MAPPED(&chosen)) {
        memcpy(&address, &chosen.s6_addr[12], sizeof address);
    }
    return address;
}

EXPORTED int bind(int descriptor, __CONST_SOCKADDR_ARG argument, socklen_t length) {
    const struct sockaddr *address;
    memcpy(&address, &argument, sizeof address); /* glibc declares it as a union of pointers */

    if (length >= sizeof(struct sockaddr_in) && address->sa_family == AF_INET) {
        struct sockaddr_in narrowed;
        memcpy(&narrowed, address, sizeof narrowed);
        if (narrowed.sin_addr.s_addr == htonl(INADDR_ANY)) {
            narrowed.sin_addr = chosen_ipv4();
        }
        return syscall(SYS_bind, descriptor, &narrowed, sizeof narrowed);
    }
    if (length >= sizeof(struct sockaddr_in6) && address->sa_family == AF_INET6) {
        struct sockaddr_in6 narrowed;
        memcpy(&narrowed, address, sizeof narrowed);
        if (IN6_IS_ADDR_UNSPECIFIED(&narrowed.sin6_addr)) {
            narrowed.sin6_addr = chosen;
        }
        return syscall(SYS_bind, descriptor, &narrowed, sizeof narrowed);
    }
    return syscall(SYS_bind, descriptor, address, length);
}
