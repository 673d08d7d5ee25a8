/* Preloaded, this makes the call that changes a file for the FAIL_AT-th time go
 * wrong: with FAIL_BY=kill the process dies there, and otherwise the disk is
 * full from then on. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int fails(int needsRoom) {
  static int calls;
  if (++calls < atoi(getenv("FAIL_AT")))
    return 0;
  if (strcmp(getenv("FAIL_BY"), "kill") == 0)
    raise(SIGKILL);
  errno = ENOSPC;
  return needsRoom;
}

#define INTERCEPT(type, name, needsRoom, parameters, arguments)                \
  type name parameters {                                                       \
    type(*real) parameters = dlsym(RTLD_NEXT, #name);                          \
    return fails(needsRoom) ? -1 : real arguments;                             \
  }

/* Also writes only a part, as a system may. */
INTERCEPT(ssize_t, write, file > 2, (int file, const void *data, size_t bytes),
          (file, data, bytes > 400 ? 400 : bytes))
INTERCEPT(int, fsync, 1, (int file), (file))
INTERCEPT(int, mkdir, 1, (const char *path, mode_t mode), (path, mode))
INTERCEPT(int, rename, 1, (const char *from, const char *to), (from, to))
INTERCEPT(int, rmdir, 0, (const char *path), (path))
INTERCEPT(int, unlink, 0, (const char *path), (path))
