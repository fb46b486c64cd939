// Runs a kernel's programs on torch's threads.
#include <pthread.h>
#include <stdlib.h>

#include "call.h"

#define MOST_THREADS 256
#define OUT_OF_MEMORY -1

typedef struct {
    i64 next, end;
} __attribute__((aligned(64))) Share;

typedef struct {
    const Call *call;
    i32 threads, failure;
    Share *shares;
} Launch;

// A thread keeps its scratch memory for its next kernel, and frees it when it ends.
static pthread_key_t scratch_key;
static __thread i64 scratch_size;

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&scratch_key, free); }

static char *scratch_for(const Call *call) {
    i32 multiplies = call->multiply_f32 || call->multiply_f64 || call->multiply_bf16;
    i64 packing = multiplies ? PACKING_BYTES : 0;
    i64 size = packing + call->scratch_bytes + 64;
    char *memory = pthread_getspecific(scratch_key);
    if (size > scratch_size) {
        free(memory);
        memory = aligned_alloc(64, size);
        pthread_setspecific(scratch_key, memory);
        scratch_size = memory ? size : 0;
    }
    return memory ? memory + packing : NULL;
}

// Each thread does its own share of neighbouring programs, and then helps with the others'.
static void work(void *shared) {
    Launch *launch = shared;
    const Call *call = launch->call;
    char *scratch = scratch_for(call);
    i32 failure = scratch ? 0 : OUT_OF_MEMORY;
    i32 own = launch->threads > 1 ? call->thread_number() : 0;
    for (i32 k = 0; k < launch->threads && !failure; k++) {
        Share *share = &launch->shares[(own + k) % launch->threads];
        i64 program;
        while (!failure &&
               (program = __atomic_fetch_add(&share->next, 1, __ATOMIC_RELAXED)) < share->end)
            failure = call->kernel(call, program, scratch);
    }
    if (failure) __atomic_store_n(&launch->failure, failure, __ATOMIC_RELAXED);
}

// Gives what a program that failed gave, or zero.
EXPORTED i32 launch(const Call *call) {
    i32 threads = MAXIMUM(MINIMUM(MINIMUM(call->threads, call->programs), MOST_THREADS), 1);
    Share shares[threads];
    for (i32 k = 0; k < threads; k++)
        shares[k] = (Share){call->programs * k / threads, call->programs * (k + 1) / threads};
    Launch launch = {.call = call, .threads = threads, .shares = shares};
    if (threads == 1)
        work(&launch);
    else  // a team of another size would make OpenMP end or start threads
        call->in_parallel(work, &launch, call->threads, 0);
    return launch.failure;
}

// Whether this compiler left arithmetic as it is written. A script may add flags after ours.
EXPORTED i32 keeps_to_ieee(void) {
    static volatile f32 given[] = {0, 1, 5, 0x1p24f, 0x1.001p0f};
    const f32 zero = given[0], one = given[1], five = given[2], large = given[3], near = given[4];
    const f32 nan = zero / given[0], infinity = one / zero;
    volatile union { f32 value; u32 bits; } sum_of_zeros = {-zero + 0.0f};
    return nan != nan && __builtin_isinf(infinity) && sum_of_zeros.bits == 0 &&
           one + large - large == 0 &&       // no reordering, and no excess precision
           near * near - 0x1.002p0f == 0 &&  // no fused multiply-add
           five / 3 == 0x1.aaaaaap0f &&      // no multiplying by a reciprocal
           sizeof 0.1 == sizeof(f64);
}
