/* Preloaded, it counts the bytes alive from posix_memalign, which is how torch allocates CPU
   tensors. Unlike torch's profiler, it sees every thread, gloo's too. */
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <search.h>
#include <stdint.h>

void *__libc_memalign(size_t, size_t);
void __libc_free(void *);

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static void *counted; /* a tree of pointers */
static __thread int inside __attribute__((tls_model("initial-exec")));
int64_t live_bytes, peak_bytes;

static int compare(const void *a, const void *b) { return (a > b) - (a < b); }

int posix_memalign(void **result, size_t alignment, size_t size) {
  if (!(*result = __libc_memalign(alignment, size))) return ENOMEM;
  if (alignment == 64 && size >= 1024) {
    pthread_mutex_lock(&lock);
    tsearch(*result, &counted, compare);
    live_bytes += malloc_usable_size(*result);
    if (live_bytes > peak_bytes) peak_bytes = live_bytes;
    pthread_mutex_unlock(&lock);
  }
  return 0;
}

void free(void *pointer) {
  if (pointer && !inside && (uintptr_t)pointer % 64 == 0 && malloc_usable_size(pointer) >= 1024) {
    pthread_mutex_lock(&lock);
    inside = 1;
    if (tdelete(pointer, &counted, compare)) live_bytes -= malloc_usable_size(pointer);
    inside = 0;
    pthread_mutex_unlock(&lock);
  }
  __libc_free(pointer);
}
