// Vector functions from SLEEF, which torch has built in. They are within one ulp.
#pragma once
#include "vectors.h"

// <dlfcn.h> would add to every kernel's compile time.
void *dlopen(const char *file, int flags), *dlsym(void *library, const char *name);
#define ONLY_IF_LOADED 5  // RTLD_LAZY | RTLD_NOLOAD

#if LANES == 16
#define SLEEF_f32 "f16_u10"
#define SLEEF_f64 "d8_u10"
#elif LANES == 8
#define SLEEF_f32 "f8_u10"
#define SLEEF_f64 "d4_u10"
#else
#define SLEEF_f32 "f4_u10"
#define SLEEF_f64 "d2_u10"
#endif

// Null if torch has no such function. `found` points to itself until it has been looked for.
static inline void *sleef_function(void **found, const char *name) {
    if (*found == found) {
        void *torch = dlopen("libtorch_cpu.so", ONLY_IF_LOADED);
        *found = torch ? dlsym(torch, name) : 0;
    }
    return *found;
}

// A function of one operand ignores `b`. `by_lane` gives the result where SLEEF is missing.
#define SLEEF(T, name, a, b, by_lane)                                                      \
    ({                                                                                     \
        typedef T whole __attribute__((vector_size(VECTOR_BYTES)));                        \
        static void *found_ = &found_;                                                     \
        whole (*call_)(whole, whole) = sleef_function(&found_, "Sleef_" #name SLEEF_##T);  \
        union { T##v all; whole parts[sizeof(T) / 4]; } x_ = {a}, y_ = {b};                \
        for (i32 k = 0; call_ && k < sizeof(T) / 4; k++)                                   \
            x_.parts[k] = call_(x_.parts[k], y_.parts[k]);                                 \
        call_ ? x_.all : by_lane;                                                          \
    })
