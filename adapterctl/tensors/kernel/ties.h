/* The two loops of a TIES merge, as in compute/mixing.py. */

INLINE void count_digit(char *counts, uint32_t digit) {
    int64_t count;
    memcpy(&count, counts + 8 * digit, 8);
    count++;
    memcpy(counts + 8 * digit, &count, 8);
}

INLINE void count_low_halves(Bits magnitudes, size_t lanes, uint32_t high, char *counts) {
    if (!has_any_sign((Bits)(magnitudes >> 16 == high))) return;
    for (size_t lane = 0; lane < lanes; lane++) {
        if (magnitudes[lane] >> 16 == high) count_digit(counts, magnitudes[lane] & 0xFFFF);
    }
}

TARGET static void count_magnitudes(const char *bytes, size_t count, int high, char *counts) {
    if (high >= 0) {
        Values all = as_float32(bytes);
        FOR_VECTORS(0, count, count_low_halves(magnitude_of(load(all, index, lanes)), lanes, high, counts));
        return;
    }
    UNROLLED for (size_t index = 0; index < count; index++) {
        uint16_t half;
        memcpy(&half, bytes + 4 * index + 2, 2);
        count_digit(counts, half & 0x7FFF);
    }
}

INLINE Floats elect_vector(Voters voters, size_t count, size_t index, size_t lanes) {
    Floats votes = {0}, above = {0}, below = {0};
    Integers count_above = {0}, count_below = {0};
    for (size_t n = 0; n < voters.count; n++) {
        uint32_t floor, weight;
        memcpy(&floor, voters.floors + 4 * n, 4);
        memcpy(&weight, voters.weights + 4 * n, 4);
        Floats part = load(as_float32(voters.parts), n * count + index, lanes);
        part = (Floats)(((Bits)part & ~(Bits)is_below(magnitude_of(part), floor)) ^ (weight & SIGN));
        Bits weighted = (Bits)(part * (Floats)repeat(weight & ~SIGN));
        votes += part;
        count_above -= part > 0;
        count_below -= part < 0;
        /* A NaN goes into both sums. */
        above += (Floats)(weighted & ~(Bits)(part < 0));
        below += (Floats)(weighted & ~(Bits)(part > 0));
    }
    Bits agreeing = larger_of(choose(votes >= 0, (Bits)count_above, (Bits)count_below), repeat(1));
    Floats sum = (Floats)choose(votes >= 0, (Bits)above, (Bits)below);
    return sum / __builtin_convertvector((Integers)agreeing, Floats);
}

TARGET static void elect_signs(Voters voters, char *out, size_t count) {
    FOR_VECTORS(0, count, store(as_float32(out), index, lanes, elect_vector(voters, count, index, lanes)));
}
