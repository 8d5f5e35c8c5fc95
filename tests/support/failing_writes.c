// Preloaded into a job, makes its FAIL_AT-th write, sync or rename fail as on a full disk, and says so.
// With FAIL_IN, only the calls of that name count.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>

static atomic_int calls;

static int fails(const char *name) {
    if (getenv("FAIL_IN") && strcmp(getenv("FAIL_IN"), name)) return 0;
    if (++calls != atoi(getenv("FAIL_AT"))) return 0;
    fprintf(stderr, "injected in %s\n", name);
    errno = ENOSPC;
    return 1;
}

#define FAILING(result, name, applies, parameters, arguments) \
    result name parameters { \
        if (applies && fails(#name)) return -1; \
        return ((result(*) parameters)dlsym(RTLD_NEXT, #name))arguments; \
    }

FAILING(ssize_t, write, fd > 2, (int fd, const void *bytes, size_t size), (fd, bytes, size))
FAILING(ssize_t, pwrite64, 1, (int fd, const void *bytes, size_t size, off64_t at), (fd, bytes, size, at))
FAILING(int, fsync, 1, (int fd), (fd))
FAILING(int, fdatasync, 1, (int fd), (fd))
FAILING(int, rename, 1, (const char *from, const char *to), (from, to))
