/* Windows 10 and later. Paths are UTF-8. */
#include "platform.h"

#ifdef _WIN32

#include <stdlib.h>
#include <windows.h>

#define LONGEST_PATH 32768

static bool refuse(pi_call *call, pi_status status, const char *action) {
    char reason[200] = "";
    FormatMessageA(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK, NULL,
                   GetLastError(), 0, reason, sizeof reason, NULL);
    return pi_fail(call, status, "can't %s: %s", action, reason);
}

static bool widen(const char *path, wchar_t wide[LONGEST_PATH]) {
    return MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, LONGEST_PATH) > 0;
}

static bool map_handle(HANDLE file, pi_mapping *mapping, pi_call *call) {
    LARGE_INTEGER size;
    if (GetFileType(file) != FILE_TYPE_DISK || !GetFileSizeEx(file, &size))
        return pi_fail(call, PI_BAD_MODEL, "not a regular file");
    if (size.QuadPart == 0) return true;
    HANDLE section = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
    void *data = section ? MapViewOfFile(section, FILE_MAP_READ, 0, 0, 0) : NULL;
    if (data)
        *mapping = (pi_mapping){data, (size_t)size.QuadPart};
    else
        refuse(call, PI_BAD_MODEL, "map the file");
    if (section) CloseHandle(section);
    return data != NULL;
}

bool pi_map_file(const char *path, pi_mapping *mapping, pi_call *call) {
    *mapping = (pi_mapping){0};
    wchar_t wide[LONGEST_PATH];
    HANDLE file = widen(path, wide) ? CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL,
                                                  OPEN_EXISTING, FILE_ATTRIBUTE_NORMAL, NULL)
                                    : INVALID_HANDLE_VALUE;
    if (file == INVALID_HANDLE_VALUE) return refuse(call, PI_BAD_MODEL, "open the file");
    bool mapped = map_handle(file, mapping, call);
    CloseHandle(file);
    return mapped;
}

/* Large pages would need a privilege that users don't have. */
bool pi_map_memory(size_t size, pi_mapping *mapping, pi_call *call) {
    void *data = VirtualAlloc(NULL, size + 1, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (!data) return pi_fail(call, PI_DEVICE_FAILED, "out of memory: %zu MB more is needed", size >> 20);
    *mapping = (pi_mapping){data, size + 1};
    return true;
}

void pi_unmap(pi_mapping *mapping) {
    if (mapping->data && !UnmapViewOfFile(mapping->data)) VirtualFree(mapping->data, 0, MEM_RELEASE);
    *mapping = (pi_mapping){0};
}

/* Unlocking pages that aren't locked takes them out of the working set. */
void pi_drop_file_pages(const uint8_t *data, size_t size) { VirtualUnlock((void *)data, size); }

double pi_seconds(void) {
    LARGE_INTEGER now, frequency;
    QueryPerformanceCounter(&now);
    QueryPerformanceFrequency(&frequency);
    return (double)now.QuadPart / (double)frequency.QuadPart;
}

long pi_process_id(void) { return (long)GetCurrentProcessId(); }

void pi_nap(void) { SwitchToThread(); } /* the shortest sleep is many milliseconds */

void *pi_library_open(const char *name) {
    wchar_t wide[LONGEST_PATH];
    return widen(name, wide) ? LoadLibraryExW(wide, NULL, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS) : NULL;
}

void *pi_library_symbol(void *library, const char *name) { return (void *)GetProcAddress(library, name); }

struct pi_thread {
    HANDLE handle;
    void (*run)(void *argument);
    void *argument;
};

static DWORD WINAPI run_thread(void *thread) {
    ((pi_thread *)thread)->run(((pi_thread *)thread)->argument);
    return 0;
}

pi_thread *pi_thread_start(void (*run)(void *), void *argument, pi_call *call) {
    pi_thread *thread = pi_alloc(1, sizeof *thread, call);
    if (!thread) return NULL;
    *thread = (pi_thread){.run = run, .argument = argument};
    thread->handle = CreateThread(NULL, PI_STACK_BYTES, run_thread, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    if (thread->handle) return thread;
    refuse(call, PI_DEVICE_FAILED, "start another thread");
    free(thread);
    return NULL;
}

void pi_thread_join(pi_thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
    free(thread);
}

struct pi_bell {
    SRWLOCK lock;
    CONDITION_VARIABLE rung;
};

pi_bell *pi_bell_create(pi_call *call) {
    pi_bell *bell = pi_alloc(1, sizeof *bell, call);
    if (bell) *bell = (pi_bell){SRWLOCK_INIT, CONDITION_VARIABLE_INIT};
    return bell;
}

void pi_bell_destroy(pi_bell *bell) { free(bell); }

void pi_bell_await(pi_bell *bell, const atomic_uint *value, unsigned seen) {
    AcquireSRWLockExclusive(&bell->lock);
    while (atomic_load(value) == seen) SleepConditionVariableSRW(&bell->rung, &bell->lock, INFINITE, 0);
    ReleaseSRWLockExclusive(&bell->lock);
}

void pi_bell_ring(pi_bell *bell) {
    AcquireSRWLockExclusive(&bell->lock);
    WakeAllConditionVariable(&bell->rung);
    ReleaseSRWLockExclusive(&bell->lock);
}

#endif
