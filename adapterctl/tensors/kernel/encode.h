/* Blocks of float32 values to the codes of quantized formats. */

TARGET static void find_largest(const char *bytes, size_t block, char *out, size_t count) {
    for (size_t n = 0; n < count; n++) {
        Values values = as_float32(bytes + 4 * n * block);
        Bits by_lane = {0};
        FOR_VECTORS(0, block, by_lane = larger_of(by_lane, magnitude_of(load(values, index, lanes))));
        uint32_t largest = 0;
        _Pragma("GCC unroll 1") /* Left as a loop, it becomes a few shuffles. */
        for (int lane = 0; lane < LANES; lane++) largest = by_lane[lane] > largest ? by_lane[lane] : largest;
        memcpy(out + 4 * n, &largest, 4);
    }
}

/* As `round_to_e4m3` in quantization/codecs/fp8.py. */
INLINE void encode_e4m3(Floats values, char *out, size_t lanes) {
    Bits power = larger_of((Bits)values & EXPONENT, repeat(121u << 23)) + (20u << 23);
    Bits sum = (Bits)((Floats)power + (Floats)magnitude_of(values));
    Bits codes = ((sum + (sum >> 20) - (127 + 20 - 6) * 8) & 0xFF) | ((Bits)values >> 24 & 0x80);
    Bytes bytes = __builtin_convertvector((Halves)PACK_HALVES(codes), Bytes);
    memcpy(out, &bytes, lanes);
}

INLINE Floats pick(const float *table, Integers places) {
#ifdef PICK
    return (Floats)PICK(table, places);
#else
    Floats values;
    for (int lane = 0; lane < LANES; lane++) values[lane] = table[places[lane]];
    return values;
#endif
}

/* The number of bounds that each value exceeds, two to a byte, the first in its high half. */
INLINE void encode_pairs(Floats values, const Levels *levels, char *out, size_t lanes) {
    Integers codes = -(values > levels->bounds[0][0]);
    UNROLLED for (int bit = 1; bit < CODE_BITS; bit++) {
        codes += codes - (values > pick(levels->bounds[bit], codes));
    }
    typedef uint32_t Pairs __attribute__((vector_size(2 * LANES)));
    typedef uint16_t Narrow __attribute__((vector_size(LANES)));
    typedef uint8_t Packed __attribute__((vector_size(LANES / 2)));
    Pairs pairs = (Pairs)PACK_HALVES(codes);
    Packed bytes = __builtin_convertvector(__builtin_convertvector(pairs << 4 | pairs >> 16, Narrow), Packed);
    memcpy(out, &bytes, lanes / 2);
}

TARGET static void encode(
    const char *bytes, const char *factors, size_t block, const Levels *given, char *out, size_t count
) {
    Values values = as_float32(bytes);
    const Levels levels = given ? *given : (Levels){{{0}}}; /* A copy cannot change when `out` is written. */
    for (size_t start = 0; start < count; start += block, factors += 4) {
        float factor;
        memcpy(&factor, factors, 4);
        size_t stop = start + block;
        if (given) {
            FOR_VECTORS(
                start,
                stop,
                encode_pairs(load(values, index, lanes) * factor, &levels, out + index / 2, lanes)
            );
        } else {
            FOR_VECTORS(start, stop, encode_e4m3(load(values, index, lanes) * factor, out + index, lanes));
        }
    }
}
