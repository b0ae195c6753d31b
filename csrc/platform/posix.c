/* Linux, macOS and Android. */
#include "platform.h"

#ifndef _WIN32

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* AddressSanitizer knows nothing of mappings, so it is told where their contents end. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(data, size) ((void)(data), (void)(size))
#define ASAN_UNPOISON_MEMORY_REGION(data, size) ((void)(data), (void)(size))
#endif

#define HUGE_PAGE ((size_t)2 << 20)

static size_t page_size(void) { return (size_t)sysconf(_SC_PAGESIZE); }

static bool map_descriptor(int file, pi_mapping *mapping, pi_call *call) {
    struct stat status;
    if (fstat(file, &status)) return pi_fail(call, PI_BAD_MODEL, "%s", strerror(errno));
    if (!S_ISREG(status.st_mode)) return pi_fail(call, PI_BAD_MODEL, "not a regular file");
    if (status.st_size == 0) return true;
    void *data = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (data == MAP_FAILED) return pi_fail(call, PI_BAD_MODEL, "can't map the file: %s", strerror(errno));
    *mapping = (pi_mapping){data, (size_t)status.st_size};
    ASAN_POISON_MEMORY_REGION(mapping->data + mapping->size, -mapping->size % page_size());
    return true;
}

bool pi_map_file(const char *path, pi_mapping *mapping, pi_call *call) {
    *mapping = (pi_mapping){0};
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a named pipe must not block */
    if (file < 0) return pi_fail(call, PI_BAD_MODEL, "%s", strerror(errno));
    bool mapped = map_descriptor(file, mapping, call);
    close(file);
    return mapped;
}

bool pi_map_memory(size_t size, pi_mapping *mapping, pi_call *call) {
    size_t whole = PI_ROUND_UP(size + 1, HUGE_PAGE);
    uint8_t *data = mmap(NULL, whole + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return pi_fail(call, PI_DEVICE_FAILED, "out of memory: %zu MB more is needed", whole >> 20);
    size_t head = -(uintptr_t)data % HUGE_PAGE;
    if (head) munmap(data, head);
    data += head;
    munmap(data + whole, HUGE_PAGE - head);
#ifdef MADV_HUGEPAGE
    madvise(data, whole, MADV_HUGEPAGE);
#endif
    ASAN_POISON_MEMORY_REGION(data + size, whole - size);
    *mapping = (pi_mapping){data, whole};
    return true;
}

void pi_unmap(pi_mapping *mapping) {
    if (!mapping->data) return;
    size_t whole = PI_ROUND_UP(mapping->size, page_size()), end = PI_MIN(whole, HUGE_PAGE);
    ASAN_UNPOISON_MEMORY_REGION(mapping->data + whole - end, end);
    munmap(mapping->data, mapping->size);
    *mapping = (pi_mapping){0};
}

void pi_drop_file_pages(const uint8_t *data, size_t size) {
    size_t before = (uintptr_t)data % page_size();
    madvise((void *)(data - before), size + before, MADV_DONTNEED);
}

double pi_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

long pi_process_id(void) { return getpid(); }

void pi_nap(void) { nanosleep(&(struct timespec){.tv_nsec = 20000}, NULL); }

void *pi_library_open(const char *name) { return dlopen(name, RTLD_NOW | RTLD_LOCAL); }

void *pi_library_symbol(void *library, const char *name) { return dlsym(library, name); }

struct pi_thread {
    pthread_t handle;
    void (*run)(void *argument);
    void *argument;
};

static void *run_thread(void *thread) {
    ((pi_thread *)thread)->run(((pi_thread *)thread)->argument);
    return NULL;
}

pi_thread *pi_thread_start(void (*run)(void *), void *argument, pi_call *call) {
    pi_thread *thread = pi_alloc(1, sizeof *thread, call);
    if (!thread) return NULL;
    *thread = (pi_thread){.run = run, .argument = argument};
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, PI_STACK_BYTES);
    int error = pthread_create(&thread->handle, &attributes, run_thread, thread);
    pthread_attr_destroy(&attributes);
    if (!error) return thread;
    free(thread);
    pi_fail(call, PI_DEVICE_FAILED, "can't start another thread: %s", strerror(error));
    return NULL;
}

void pi_thread_join(pi_thread *thread) {
    pthread_join(thread->handle, NULL);
    free(thread);
}

struct pi_bell {
    pthread_mutex_t mutex;
    pthread_cond_t rung;
};

pi_bell *pi_bell_create(pi_call *call) {
    pi_bell *bell = pi_alloc(1, sizeof *bell, call);
    if (!bell) return NULL;
    pthread_mutex_init(&bell->mutex, NULL);
    pthread_cond_init(&bell->rung, NULL);
    return bell;
}

void pi_bell_destroy(pi_bell *bell) {
    pthread_cond_destroy(&bell->rung);
    pthread_mutex_destroy(&bell->mutex);
    free(bell);
}

void pi_bell_await(pi_bell *bell, const atomic_uint *value, unsigned seen) {
    pthread_mutex_lock(&bell->mutex);
    while (atomic_load(value) == seen) pthread_cond_wait(&bell->rung, &bell->mutex);
    pthread_mutex_unlock(&bell->mutex);
}

void pi_bell_ring(pi_bell *bell) {
    pthread_mutex_lock(&bell->mutex);
    pthread_cond_broadcast(&bell->rung);
    pthread_mutex_unlock(&bell->mutex);
}

#endif
