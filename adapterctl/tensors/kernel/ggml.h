/* ggml's commonest block types to float32. The compiler vectorises these loops for each instruction set. */

INLINE float read_half(const uint8_t *bytes) { return load((Values){(char *)bytes, FLOAT16}, 0, 1)[0]; }

INLINE void decode_q8_0(const uint8_t *restrict block, float *restrict values) {
    float step = read_half(block);
    for (int index = 0; index < 32; index++) values[index] = step * (int8_t)block[2 + index];
}

INLINE void decode_q4_0(const uint8_t *restrict block, float *restrict values) {
    float step = read_half(block);
    for (int index = 0; index < 16; index++) {
        values[index] = step * ((block[2 + index] & 15) - 8);
        values[16 + index] = step * ((block[2 + index] >> 4) - 8);
    }
}

/* Q4_K and Q5_K: eight groups of 32 values, each with a 6-bit step and a 6-bit floor. */
INLINE void decode_groups(const uint8_t *restrict block, float *restrict values, bool has_fifth_bit) {
    float step_unit = read_half(block), floor_unit = read_half(block + 2);
    const uint8_t *packed = block + 4, *fifth = block + 16, *nibbles = block + (has_fifth_bit ? 48 : 16);
#pragma GCC unroll 8
    for (int group = 0; group < 8; group++) {
        int steps = packed[group % 4], floors = packed[4 + group % 4], shared = packed[8 + group % 4];
        float step = step_unit * (group < 4 ? steps & 63 : (shared & 15) | (steps >> 6 << 4));
        float floor = floor_unit * (group < 4 ? floors & 63 : (shared >> 4) | (floors >> 6 << 4));
        for (int index = 0; index < 32; index++) {
            int code = nibbles[group / 2 * 32 + index] >> (group % 2 * 4) & 15;
            if (has_fifth_bit) code |= (fifth[index] >> group & 1) << 4;
            values[group * 32 + index] = step * code - floor;
        }
    }
}

/* Sixteen groups of 16 values. Low nibbles, high pairs of bits and 8-bit steps lie in three runs. */
INLINE void decode_q6_k(const uint8_t *restrict block, float *restrict values) {
    float step_unit = read_half(block + 208);
    int8_t codes[256];
#pragma GCC unroll 8
    for (int run = 0; run < 8; run++) {
        const uint8_t *low = block + run / 4 * 64 + run % 2 * 32, *high = block + 128 + run / 4 * 32;
        for (int index = 0; index < 32; index++) {
            int code = (low[index] >> (run % 4 / 2 * 4) & 15) | (high[index] >> (run % 4 * 2) & 3) << 4;
            codes[run * 32 + index] = code - 32;
        }
    }
    for (int group = 0; group < 16; group++) {
        float step = step_unit * (int8_t)block[192 + group];
#pragma GCC unroll 1
        for (int index = 0; index < 16; index++) values[group * 16 + index] = step * codes[group * 16 + index];
    }
}

TARGET static void decode_ggml(const uint8_t *blocks, GgmlType type, char *out, size_t count) {
    float values[256];
    GgmlBlock block = describe_block(type);
    for (; count; count--, blocks += block.bytes, out += 4 * block.values) {
        switch (type) {
            case Q8_0: decode_q8_0(blocks, values); break;
            case Q4_0: decode_q4_0(blocks, values); break;
            case Q4_K: decode_groups(blocks, values, false); break;
            case Q5_K: decode_groups(blocks, values, true); break;
            default: decode_q6_k(blocks, values);
        }
        for (size_t done = 0; done < block.values; done += 32) memcpy(out + 4 * done, values + done, 128);
    }
}
