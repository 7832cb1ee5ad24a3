// Preloaded into a program, this prints which of its libraries starts each thread.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved.
int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*start)(void*),
                   void* argument) {
  void* frames[8];
  const int depth = backtrace(frames, 8);
  for (int i = 1; i < depth; ++i) {
    Dl_info caller;
    if (dladdr(frames[i], &caller) == 0 || strstr(caller.dli_fname, "libstdc++") != NULL) continue;
    dprintf(STDOUT_FILENO, "thread from %s\n", basename(caller.dli_fname));
    break;
  }
  __typeof__(&pthread_create) next = NULL;
  *(void**)&next = dlsym(RTLD_NEXT, "pthread_create");
  return next(thread, attributes, start, argument);
}
