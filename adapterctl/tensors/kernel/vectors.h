/* Loading, rounding and storing one vector of LANES values, with the vector extensions of GCC and Clang. */

#include <string.h>

#include "kernel.h"

#define INLINE TARGET static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef uint8_t Bytes __attribute__((vector_size(LANES)));

/* An instruction set may name its own instructions for this, SIGNS, PICK and the float16 conversions. */
#ifndef PACK_HALVES
#define PACK_HALVES(bits) __builtin_convertvector(bits, Halves)
#endif

/* Bits of float32 values. */
#define SIGN 0x80000000u
#define EXPONENT 0x7F800000u
#define QUIET_NAN 0x7FC00000u
#define FLOAT16_LEAST_NORMAL 0x38800000u
#define FLOAT16_REBIAS (112u << 23)

/* The least magnitude that rounds to infinity. */
INLINE uint32_t overflow_of(Type type) {
    return type == FLOAT32 ? EXPONENT : type == BFLOAT16 ? 0x7F7F8000u : 0x477FF000u;
}

INLINE size_t least(size_t first, size_t second) { return first < second ? first : second; }

INLINE Bits repeat(uint32_t value) { return (Bits){0} + value; }

INLINE Bits choose(Integers mask, Bits chosen, Bits other) {
    return ((Bits)mask & chosen) | (~(Bits)mask & other);
}

INLINE Bits magnitude_of(Floats values) { return (Bits)values & ~SIGN; }

/* Magnitudes sort as their bits do, with NaN last. */
INLINE Integers is_below(Bits magnitude, uint32_t bound) { return (Integers)magnitude < (int32_t)bound; }

INLINE Bits larger_of(Bits first, Bits second) {
    Bits larger; /* This loop becomes one instruction. */
    for (int lane = 0; lane < LANES; lane++) {
        larger[lane] = first[lane] > second[lane] ? first[lane] : second[lane];
    }
    return larger;
}

INLINE Bits smaller_of(Bits first, Bits second) {
    Bits smaller;
    for (int lane = 0; lane < LANES; lane++) {
        smaller[lane] = first[lane] < second[lane] ? first[lane] : second[lane];
    }
    return smaller;
}

INLINE bool has_any_sign(Bits bits) {
#ifdef SIGNS
    return SIGNS(bits);
#else
    uint32_t all = 0;
    for (int lane = 0; lane < LANES; lane++) all |= bits[lane];
    return all & SIGN;
#endif
}

INLINE double sum_lanes(Floats values) {
    double sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}

/* The sign is set in each lane whose value is not finite in `type`. */
INLINE Bits mark_overflow(Floats values, Type type) { return overflow_of(type) - 1 - magnitude_of(values); }

INLINE Floats widen(Bits stored, Type type) {
    if (type == FLOAT32) return (Floats)stored;
    if (type == BFLOAT16) return (Floats)(stored << 16);
    Bits magnitude = stored & 0x7FFF, normal = (magnitude << 13) + FLOAT16_REBIAS;
    Floats subnormal = __builtin_convertvector((Integers)magnitude, Floats) * 0x1p-24f;
    Bits wide = choose(is_below(magnitude, 0x7C00), normal, normal | EXPONENT);
    return (Floats)(choose(is_below(magnitude, 0x400), (Bits)subnormal, wide) | (stored << 16 & SIGN));
}

/* To nearest, ties to even. For bfloat16, a NaN must have gone through `quieten`. */
INLINE Bits narrow(Floats values, Type type) {
    Bits bits = (Bits)values, magnitude = magnitude_of(values);
    if (type == FLOAT32) return bits;
    if (type == BFLOAT16) return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    Bits normal = (magnitude - FLOAT16_REBIAS + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    /* The floats above one half are as far apart as float16's subnormals, so the sum does the rounding. */
    Bits subnormal = (Bits)((Floats)magnitude + 0.5f) - 0x3F000000u;
    Bits special = choose(is_below(magnitude, EXPONENT + 1), repeat(0x7C00), repeat(0x7E00));
    Bits finite = choose(is_below(magnitude, FLOAT16_LEAST_NORMAL), subnormal, normal);
    return choose(is_below(magnitude, overflow_of(type)), finite, special) | (bits & SIGN) >> 16;
}

/* Rounding would carry some patterns of NaN over into numbers. */
INLINE Floats quieten(Floats values) {
    Bits bits = (Bits)values;
    return (Floats)choose(is_below(magnitude_of(values), EXPONENT + 1), bits, (bits & SIGN) | QUIET_NAN);
}

INLINE Floats round_to(Floats values, Type type) {
#ifdef NARROW_FLOAT16
    if (type == FLOAT16) return (Floats)WIDEN_FLOAT16(NARROW_FLOAT16(values));
#endif
    return widen(narrow(values, type), type);
}

/* The same hash as `_draw_bits` in tensors/floats.py. */
INLINE Bits draw_bits(Draws draws, size_t index) {
    Bits bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = (uint32_t)lane * 0x9E3779B1u;
    bits += (draws.counter + (uint32_t)index) * 0x9E3779B1u;
    bits = (bits ^ bits >> 16 ^ draws.key) * 0x85EBCA6Bu;
    return (bits ^ bits >> 13) * 0xC2B2AE35u;
}

/* One of each finite value's two neighbours in a 16-bit type, the nearer one the more often. */
INLINE Floats pick_neighbours(Floats values, Type type, Bits draws) {
    int dropped = type == BFLOAT16 ? 16 : 13;
    uint32_t largest = overflow_of(type) >> dropped << dropped;
    Bits magnitude = magnitude_of(values), lift = {0};
    magnitude = smaller_of(magnitude, repeat(largest));
    if (type == FLOAT16) { /* Its subnormals are as far apart as its least normal numbers. */
        lift = (Bits)is_below(magnitude, FLOAT16_LEAST_NORMAL) & FLOAT16_LEAST_NORMAL;
        magnitude = (Bits)((Floats)magnitude + (Floats)lift);
    }
    magnitude = (magnitude + (draws >> (32 - dropped))) >> dropped << dropped;
    if (type == FLOAT16) magnitude = (Bits)((Floats)magnitude - (Floats)lift);
    return (Floats)(magnitude | ((Bits)values & SIGN));
}

/* The distance between the two values of `type` that lie around each of these. */
INLINE Floats measure_spacing(Floats values, Type type) {
    Bits power = (Bits)values & EXPONENT;
    if (type == FLOAT16) return (Floats)larger_of(power, repeat(FLOAT16_LEAST_NORMAL)) * 0x1p-10f;
    return (Floats)power * (type == BFLOAT16 ? 0x1p-7f : 0x1p-23f);
}

/* `count` values from `index` on, and zeros in the other lanes. */
INLINE Floats load(Values from, size_t index, size_t count) {
    if (from.type == FLOAT32) {
        Floats values = {0};
        memcpy(&values, from.bytes + 4 * index, 4 * count);
        return values;
    }
    Halves halves = {0};
    memcpy(&halves, from.bytes + 2 * index, 2 * count);
#ifdef WIDEN_FLOAT16
    if (from.type == FLOAT16) return (Floats)WIDEN_FLOAT16(halves);
#endif
    Bits bits; /* GCC makes one instruction of this loop, and several of __builtin_convertvector. */
    for (int lane = 0; lane < LANES; lane++) bits[lane] = halves[lane];
    return widen(bits, from.type);
}

/* Values that `are_rounded` already lie on the type's grid. */
INLINE void put(Values to, size_t index, size_t count, Floats values, bool are_rounded) {
    if (to.type == FLOAT32) {
        memcpy(to.bytes + 4 * index, &values, 4 * count);
        return;
    }
    Bits bits = are_rounded && to.type == BFLOAT16 ? (Bits)values >> 16 : narrow(values, to.type);
    Halves halves = (Halves)PACK_HALVES(bits);
#ifdef NARROW_FLOAT16
    if (to.type == FLOAT16) halves = (Halves)NARROW_FLOAT16(values);
#endif
    memcpy(to.bytes + 2 * index, &halves, 2 * count);
}

INLINE void store(Values to, size_t index, size_t count, Floats values) {
    put(to, index, count, values, false);
}

INLINE Values as_float32(const void *bytes) { return (Values){(char *)bytes, FLOAT32}; }

/* Runs STEP with `index` and `lanes` set for each vector from START to STOP. Only the last can be short. */
#define FOR_VECTORS(START, STOP, STEP)                    \
    do {                                                  \
        size_t index = (START);                           \
        for (; index + LANES <= (STOP); index += LANES) { \
            const size_t lanes = LANES;                   \
            STEP;                                         \
        }                                                 \
        if (index < (STOP)) {                             \
            const size_t lanes = (STOP) - index;          \
            STEP;                                         \
        }                                                 \
    } while (0)

/* Runs STEP with the type of VALUES as a constant, which leaves each copy of STEP without that branch. */
#define FOR_TYPE(VALUES, STEP)                \
    do {                                      \
        if (VALUES.type == FLOAT32) {         \
            VALUES.type = FLOAT32;            \
            STEP;                             \
        } else if (VALUES.type == BFLOAT16) { \
            VALUES.type = BFLOAT16;           \
            STEP;                             \
        } else {                              \
            VALUES.type = FLOAT16;            \
            STEP;                             \
        }                                     \
    } while (0)
