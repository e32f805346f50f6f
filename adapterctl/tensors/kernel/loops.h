/* The loops, compiled once for each instruction set by a file that first defines its sizes. */

#include "vectors.h"
#include "encode.h"
#include "ggml.h"
#include "ties.h"

enum { PANEL = BLOCK_VECTORS * LANES };
/* Sums are kept in float32 for this many values, and then added in float64. */
enum { CHUNK = 4096 };

_Static_assert((int)PANEL <= (int)WIDEST_PANEL, "the module allocates the panel");

INLINE Bits convert_vector(Values source, Values out, size_t index, size_t lanes, Draws draws) {
    Floats values = load(source, index, lanes);
    Bits overflow = mark_overflow(values, out.type);
    if (out.type != FLOAT32) {
        values = draws.enabled ? pick_neighbours(values, out.type, draw_bits(draws, index)) : quieten(values);
    }
    put(out, index, lanes, values, draws.enabled);
    return overflow;
}

TARGET static bool convert(Values source, Values out, size_t count, Draws draws) {
    Bits overflow = {0};
    FOR_TYPE(
        source,
        FOR_TYPE(out, FOR_VECTORS(0, count, overflow |= convert_vector(source, out, index, lanes, draws)))
    );
    return !has_any_sign(overflow);
}

/* A narrow product, as in a truncated SVD, would waste half of a whole panel. */
INLINE size_t count_vectors(size_t width) { return width > PANEL / 2 ? BLOCK_VECTORS : BLOCK_VECTORS / 2; }

/* Copies some columns of the right factor side by side. Its own rows would fall into one set of the cache. */
INLINE void fill_panel(Product product, size_t column, size_t width, Floats *to) {
    for (size_t k = 0; k < product.rank; k++) {
        Values from = as_float32(product.right + 4 * (k * product.columns + column));
        Floats *end = to + count_vectors(width);
        FOR_VECTORS(0, width, *to++ = load(from, index, lanes));
        while (to < end) *to++ = (Floats){0};
    }
}

INLINE void sum_block(const Product *product, const Floats *right, size_t first_row, Floats *block, int vectors) {
    Floats sums[BLOCK_ROWS][BLOCK_VECTORS];
    const char *rows[BLOCK_ROWS];
    UNROLLED for (int r = 0; r < BLOCK_ROWS; r++) {
        /* Past the end, the last row is done again. */
        rows[r] = product->left + 4 * product->rank * least(first_row + r, product->rows - 1);
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (Floats){0};
    }
    for (size_t k = 0; k < product->rank; k++, right += vectors) {
        UNROLLED for (int r = 0; r < BLOCK_ROWS; r++) {
            float left;
            memcpy(&left, rows[r] + 4 * k, 4);
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += left * right[v];
        }
    }
    UNROLLED for (int r = 0; r < BLOCK_ROWS; r++) {
        UNROLLED for (int v = 0; v < vectors; v++) block[r * BLOCK_VECTORS + v] = sums[r][v];
    }
}

/* One block of the product, summed in registers. Inlined, it would have to share them with its caller. */
TARGET __attribute__((noinline))
static void multiply_block(const Product *product, const Floats *panel, size_t row, size_t width, Floats *out) {
    if (count_vectors(width) == BLOCK_VECTORS) {
        sum_block(product, panel, row, out, BLOCK_VECTORS);
    } else {
        sum_block(product, panel, row, out, BLOCK_VECTORS / 2);
    }
}

/* The product is added last and whole: a small term that went straight onto the weight would be lost. */
INLINE Bits add_vector(Values source, Values out, size_t index, size_t lanes, Floats update, Draws draws) {
    Floats values = load(source, index, lanes) + update;
    Bits overflow = mark_overflow(values, out.type);
    if (draws.enabled && out.type != FLOAT32) {
        values = pick_neighbours(values, out.type, draw_bits(draws, index));
    }
    put(out, index, lanes, values, draws.enabled);
    return overflow;
}

/* Adds `count` panels of `width` columns, a few rows at a time, so that each row is read in a long run. */
INLINE bool add_panels(
    Values source, Values out, Product product, Draws draws, size_t column, size_t count, size_t width
) {
    size_t size = size_of(source.type), panel_size = product.rank * BLOCK_VECTORS;
    Floats *panels = (Floats *)product.panel;
    for (size_t n = 0; n < count; n++) fill_panel(product, column + n * PANEL, width, panels + n * panel_size);
    Bits overflow = {0};
    for (size_t row = 0; row < product.rows; row += BLOCK_ROWS) {
        size_t height = least(BLOCK_ROWS, product.rows - row);
        for (size_t n = 0; n < count; n++) {
            size_t corner = row * product.columns + column + n * PANEL;
            Floats block[BLOCK_ROWS * BLOCK_VECTORS];
            multiply_block(&product, panels + n * panel_size, row, width, block);
            for (size_t r = 0; r < height; r++) {
                const Floats *update = block + r * BLOCK_VECTORS;
                size_t start = corner + r * product.columns;
                /* The processor does not foresee the step down to the next rows. */
                uintptr_t below = (uintptr_t)source.bytes + (start + BLOCK_ROWS * product.columns) * size;
                for (size_t line = 0; line < width * size; line += 64) __builtin_prefetch((char *)(below + line));
                FOR_VECTORS(
                    0, width, overflow |= add_vector(source, out, start + index, lanes, *update++, draws)
                );
            }
        }
    }
    return !has_any_sign(overflow);
}

TARGET static bool add_product(Values source, Values out, Product product, Draws draws) {
    const Draws none = {0};
    size_t whole = product.columns / PANEL, together = product.room / (product.rank * PANEL);
    bool is_finite = true;
    for (size_t first = 0; first < whole; first += together) {
        size_t count = least(together, whole - first);
#define ADD(DRAWS) is_finite &= add_panels(source, out, product, DRAWS, first * PANEL, count, PANEL)
        if (draws.enabled) {
            FOR_TYPE(source, FOR_TYPE(out, ADD(draws)));
        } else {
            FOR_TYPE(source, FOR_TYPE(out, ADD(none)));
        }
    }
    size_t rest = product.columns % PANEL;
    if (rest) is_finite &= add_panels(source, out, product, draws, whole * PANEL, 1, rest);
    return is_finite;
}

INLINE Floats square(Floats values) { return values * values; }

/* DoRA: each row is brought to its length. */
TARGET static void rescale_rows(char *tile, const char *lengths, size_t rows, size_t columns) {
    for (size_t r = 0; r < rows; r++) {
        Values row = as_float32(tile + 4 * r * columns);
        double total = 0;
        for (size_t start = 0; start < columns; start += CHUNK) {
            Floats squares = {0};
            FOR_VECTORS(start, least(start + CHUNK, columns), squares += square(load(row, index, lanes)));
            total += sum_lanes(squares);
        }
        float length;
        memcpy(&length, lengths + 4 * r, 4);
        /* A sum that overflowed must show as NaN, and not give a row of zeros. */
        float factor = length / __builtin_sqrtf((float)total) + 0 * (float)total;
        FOR_VECTORS(0, columns, store(row, index, lanes, load(row, index, lanes) * factor));
    }
}

INLINE Floats widen_e4m3(const uint8_t *codes, size_t lanes) {
    Bytes bytes = {0};
    memcpy(&bytes, codes, lanes);
    Bits bits;
    for (int lane = 0; lane < LANES; lane++) bits[lane] = bytes[lane];
    Bits magnitude = bits & 0x7F, normal = (magnitude << 20) + (120u << 23);
    Floats subnormal = __builtin_convertvector((Integers)magnitude, Floats) * 0x1p-9f;
    Bits wide = choose(is_below(magnitude, 0x7F), normal, repeat(QUIET_NAN));
    return (Floats)(choose(is_below(magnitude, 8), (Bits)subnormal, wide) | (bits << 24 & SIGN));
}

INLINE Floats look_up(Blocks blocks, size_t first, size_t lanes) {
    const uint8_t *codes = (const uint8_t *)blocks.codes;
    if (!blocks.table) return widen_e4m3(codes + first, lanes);
    if (blocks.fields == 1) {
        Floats values = {0};
        UNROLLED for (size_t lane = 0; lane < lanes; lane++) {
            float value;
            memcpy(&value, blocks.table + 4 * codes[first + lane], 4);
            values[lane] = value;
        }
        return values;
    }
    uint64_t pairs __attribute__((vector_size(4 * LANES))) = {0};
    UNROLLED for (size_t lane = 0; lane < lanes / 2; lane++) {
        uint64_t pair;
        memcpy(&pair, blocks.table + 8 * codes[first / 2 + lane], 8);
        pairs[lane] = pair;
    }
    return (Floats)pairs;
}

TARGET static void decode(Blocks blocks, Values out, size_t count) {
    for (size_t start = 0; start < count; start += blocks.block, blocks.scales += 4) {
        float scale;
        memcpy(&scale, blocks.scales, 4);
        size_t stop = least(start + blocks.block, count);
        FOR_TYPE(
            out,
            FOR_VECTORS(start, stop, store(out, index, lanes, quieten(look_up(blocks, index, lanes) * scale)))
        );
    }
}

INLINE void audit_vector(Floats before, Floats exact, Floats stored, Type grid, Floats *sums) {
    Floats update = exact - before, error = stored - exact;
    Floats never = round_to(before, grid), once = round_to(exact, grid);
    Floats spacing = measure_spacing(exact, grid), nearest = (Floats)magnitude_of(once - exact);
    Floats beyond = (Floats)magnitude_of(error) - spacing;
    sums[SEEN] += (stored - never) * update;
    sums[IF_ONCE] += (once - never) * update;
    sums[IF_TWICE] += (round_to(exact + update, grid) - never) * update;
    sums[SIZE] += square(update);
    sums[DISTANCE] += square(error);
    sums[ROUNDING] += square(nearest);
    sums[MOVED] += square(stored - never);
    sums[BIAS] += error * update;
    sums[BIAS_VARIANCE] += nearest * (spacing - nearest) * square(update);
    sums[STRAYED] += square((Floats)((Bits)beyond & (Bits)(beyond > 0)));
}

TARGET static void audit(
    const char *before_bytes, const char *exact_bytes, Values stored, Type grid, size_t count, double *sums
) {
    Values before = as_float32(before_bytes), exact = as_float32(exact_bytes);
    for (size_t start = 0; start < count; start += CHUNK) {
        Floats parts[AUDIT_SUMS] = {{0}};
        FOR_VECTORS(
            start,
            least(start + CHUNK, count),
            audit_vector(
                load(before, index, lanes), load(exact, index, lanes), load(stored, index, lanes), grid, parts
            )
        );
        UNROLLED for (int sum = 0; sum < AUDIT_SUMS; sum++) sums[sum] += sum_lanes(parts[sum]);
    }
}

typedef struct {
    Floats gap_squares, first_squares, second_squares;
    Bits largest, outside;
} Gaps;

INLINE void compare_vector(Floats first, Floats second, float atol, float rtol, Gaps *gaps) {
    Bits gap = magnitude_of(first - second);
    gaps->largest = larger_of(gaps->largest, gap);
    gaps->outside |= (Bits)((Floats)gap > atol + rtol * (Floats)magnitude_of(second));
    gaps->gap_squares += square((Floats)gap);
    gaps->first_squares += square(first);
    gaps->second_squares += square(second);
}

/* The result means nothing unless `gap_squares` is finite. */
TARGET static Distance compare(Values first, Values second, size_t count, float atol, float rtol) {
    Distance distance = {.is_within = true};
    Gaps gaps = {.largest = {0}};
    for (size_t start = 0; start < count; start += CHUNK) {
        gaps.gap_squares = gaps.first_squares = gaps.second_squares = (Floats){0};
        FOR_VECTORS(
            start,
            least(start + CHUNK, count),
            compare_vector(load(first, index, lanes), load(second, index, lanes), atol, rtol, &gaps)
        );
        distance.gap_squares += sum_lanes(gaps.gap_squares);
        distance.first_squares += sum_lanes(gaps.first_squares);
        distance.second_squares += sum_lanes(gaps.second_squares);
    }
    Floats largest = (Floats)gaps.largest;
    for (int lane = 0; lane < LANES; lane++) {
        if (largest[lane] > distance.largest) distance.largest = largest[lane];
    }
    distance.is_within = !has_any_sign(gaps.outside);
    return distance;
}

const Loops LOOPS = {
    NAME, convert, add_product, rescale_rows, decode, decode_ggml, audit, compare,
    find_largest, encode, count_magnitudes, elect_signs,
};
