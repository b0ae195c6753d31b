/* What the engine needs from the operating system. */
#pragma once

#include <stdatomic.h>

#include "call.h"

typedef struct {
    uint8_t *data;
    size_t size;
} pi_mapping;

/* Read-only. An empty file gives an empty mapping. */
bool pi_map_file(const char *path, pi_mapping *mapping, pi_call *call);

/* Zeroed memory that is taken as it is touched, if possible in 2 MiB pages, which stream much faster. */
bool pi_map_memory(size_t size, pi_mapping *mapping, pi_call *call);

void pi_unmap(pi_mapping *mapping);

/* Gives back the memory behind part of a mapped file. It stays readable. */
void pi_drop_file_pages(const uint8_t *data, size_t size);

typedef enum { PI_AVX2, PI_AVX_VNNI, PI_AVX512_VNNI, PI_AMX, PI_NEON_DOT, PI_NEON_I8MM } pi_instruction_set;
bool pi_processor_has(pi_instruction_set set);

double pi_seconds(void);
long pi_process_id(void);
void pi_nap(void); /* for some tens of microseconds */

/* NULL if no library of that name loads. Libraries stay loaded. */
void *pi_library_open(const char *name);
void *pi_library_symbol(void *library, const char *name);

#define PI_STACK_BYTES (8 << 20) /* kernels keep tiles there, and some systems' default is small */

typedef struct pi_thread pi_thread;
pi_thread *pi_thread_start(void (*run)(void *argument), void *argument, pi_call *call);
void pi_thread_join(pi_thread *thread);

/* Lets threads sleep until a value changes. Whoever changes it rings afterwards. */
typedef struct pi_bell pi_bell;
pi_bell *pi_bell_create(pi_call *call);
void pi_bell_destroy(pi_bell *bell);
void pi_bell_await(pi_bell *bell, const atomic_uint *value, unsigned seen);
void pi_bell_ring(pi_bell *bell);
