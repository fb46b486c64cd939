// Runs the programs of consecutive kernels on torch's threads, in one parallel region.
#include <pthread.h>
#include <sched.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "call.h"

#define MOST_THREADS 256
#define OUT_OF_MEMORY -1
#define MOST_SPINS 1000  // and four times as many yields, before a waiting thread sleeps

// An entry in the table of runtime/runs.py. The first word is the count of programs. If the launch
// is repeated, the last is its count of steps, in place of which the kernel is given each step.
typedef struct {
    i64 count, is_repeated, is_serial;
    char fixed[offsetof(Call, threads)];
    struct { i64 slot, constant; } words[];
} Launch;

typedef struct {
    i64 value;
} __attribute__((aligned(64))) Counter;

typedef struct {
    const Launch *first;
    const i64 *frame;
    i32 (*thread_number)(void);
    i64 most_words;
    i64 failure;     // a launch's number in the high half, and what its program gave in the low
    Counter *taken;  // for each share: a step's number, and how many of its programs have begun
    Counter done;    // programs, of all the launches
} Run;

// A thread keeps its scratch memory for its next kernel, and frees it when it ends.
static pthread_key_t scratch_key;
static __thread i64 scratch_size;

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&scratch_key, free); }

static char *scratch_for(const Call *call) {
    i32 multiplies = call->multiply_f32 || call->multiply_f64 || call->multiply_bf16 || call->multiply_i8;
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

INLINE const Launch *after(const Launch *launch) {
    return (const Launch *)&launch->words[launch->count];
}

INLINE i64 word(const Launch *launch, const i64 *frame, i64 k) {
    return frame[launch->words[k].slot] + launch->words[k].constant;
}

INLINE i64 threads_for(const Launch *launch, const i64 *frame) {
    i64 most = launch->is_serial ? 1 : MINIMUM(frame[1], MOST_THREADS);
    return MINIMUM(word(launch, frame, 0), most);
}

// Takes the next of a share's programs in that step. Gives its place in the share, or -1.
static i64 take(Counter *share, i64 number, i64 programs) {
    i64 seen = __atomic_load_n(&share->value, __ATOMIC_RELAXED), first = number << 32, next;
    do {
        if ((next = MAXIMUM(seen, first)) - first >= programs) return -1;
    } while (!__atomic_compare_exchange_n(&share->value, &seen, next + 1, 1, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    return next - first;
}

// The barrier. It waits for programs and not for threads, so a thread that is late delays no one.
static i32 await(Run *run, i64 programs) {
    for (i64 tries = 0; !__atomic_load_n(&run->failure, __ATOMIC_RELAXED); tries++) {
        if (__atomic_load_n(&run->done.value, __ATOMIC_ACQUIRE) >= programs) return 1;
        if (tries > MOST_SPINS) tries > 5 * MOST_SPINS ? usleep(20) : sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
    return 0;
}

// A thread has the same share of each step's programs, and so mostly reads what it wrote itself.
// Then it helps with the others' shares, unless all programs up to `end` are done.
static i32 take_part(Run *run, const Call *call, char *scratch, i64 own, i64 threads, i64 number,
                     i64 end) {
    for (i64 k = own; k < own + threads; k++) {
        i64 share = k % threads, start = call->programs * share / threads, done = 0, place;
        i64 size = call->programs * (share + 1) / threads - start;
        for (i32 failure; (place = take(&run->taken[share], number, size)) >= 0; done++)
            if ((failure = call->kernel(call, start + place, scratch))) return failure;
        if (done && __atomic_add_fetch(&run->done.value, done, __ATOMIC_RELEASE) == end) break;
    }
    return 0;
}

static void work(void *shared) {
    Run *run = shared;
    i64 own = run->thread_number ? run->thread_number() : 0, number = 0;
    i64 all_steps = 0, all_programs = 0;  // of the launches so far
    Call *call = __builtin_alloca(sizeof(Call) + run->most_words * sizeof(i64));
    for (const Launch *launch = run->first; launch->count; launch = after(launch), number++) {
        i64 programs = word(launch, run->frame, 0), threads = threads_for(launch, run->frame);
        i64 steps = launch->is_repeated ? word(launch, run->frame, launch->count - 1) : 1;
        i64 first_step = all_steps, end = all_programs;
        all_steps += steps, all_programs += steps * MAXIMUM(programs, 0);
        if (own >= threads) continue;
        memcpy(call, launch->fixed, sizeof launch->fixed);
        call->threads = launch->is_serial ? 1 : run->frame[1], call->programs = programs;
        for (i64 k = 1; k < launch->count; k++) call->arguments[k - 1] = word(launch, run->frame, k);
        char *scratch = scratch_for(call);
        i32 failure = scratch ? 0 : OUT_OF_MEMORY;
        for (i64 step = 0; step < steps && !failure; step++) {
            if (launch->is_repeated) call->arguments[launch->count - 2] = step;
            __builtin_prefetch(&run->taken[own], 1);  // a thread that came to help has it now
            if (!await(run, end)) return;
            failure = take_part(run, call, scratch, own, threads, first_step + step, end += programs);
        }
        if (failure) {
            __atomic_store_n(&run->failure, number << 32 | (u32)failure, __ATOMIC_RELAXED);
            return;
        }
    }
}

// The frame's stream is the number of threads. Gives a `failure`, or zero.
EXPORTED i64 launch(const Launch *first, const i64 *frame) {
    Run run = {.first = first, .frame = frame};
    i64 threads = 1;
    for (const Launch *launch = first; launch->count; launch = after(launch)) {
        threads = MAXIMUM(threads, threads_for(launch, frame));
        run.most_words = MAXIMUM(run.most_words, launch->count);
    }
    Counter taken[threads];
    run.taken = memset(taken, 0, sizeof taken);
    if (threads == 1) {
        work(&run);
    } else {  // a team of another size would make OpenMP end or start threads
        const Call *call = (const Call *)first->fixed;
        run.thread_number = call->thread_number;
        call->in_parallel(work, &run, frame[1], 0);
    }
    return run.failure;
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
