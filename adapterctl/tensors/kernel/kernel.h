/* What the module asks of an instruction set. Sizes are checked before any of these is called. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Stored tensors are little-endian."
#endif

typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Type;

static inline size_t size_of(Type type) { return type == FLOAT32 ? 4 : 2; }

/* The values may lie at any address, so they are only ever copied, and never read through a cast. */
typedef struct {
    char *bytes;
    Type type;
} Values;

/* Stochastic rounding. An element's draw follows from `counter` plus its index. */
typedef struct {
    bool enabled;
    uint32_t counter, key;
} Draws;

typedef struct {
    const char *left, *right; /* float32, [rows, rank] and [rank, columns] */
    size_t rows, rank, columns;
    float *panel; /* Aligned for any vector. */
    size_t room;  /* The values that it holds, which are at least rank * WIDEST_PANEL. */
} Product;

/* Panels of a low rank are packed together, as far as half of a first-level cache holds them. */
enum { WIDEST_PANEL = 64, LEAST_PANEL_ROWS = 64, LARGEST_VECTOR_BYTES = 64 };

typedef struct {
    const char *codes, *table, *scales; /* `fields` float32 values for each byte, or no table for E4M3. */
    size_t fields, block;
} Blocks;

enum { BOUNDS = 15, CODE_BITS = 4 };

/* For each bit of a code, the highest first, the bound that decides it, by the bits above. */
typedef struct {
    float bounds[CODE_BITS][LARGEST_VECTOR_BYTES / 4];
} Levels;

typedef struct {
    const char *parts, *floors, *weights; /* float32, with a tile or a number for each */
    size_t count;
} Voters;

typedef enum { Q8_0, Q4_0, Q4_K, Q5_K, Q6_K, GGML_TYPES } GgmlType;

typedef struct {
    const char *code;
    size_t values, bytes;
} GgmlBlock;

static inline GgmlBlock describe_block(GgmlType type) {
    static const GgmlBlock blocks[] = {
        {"Q8_0", 32, 34}, {"Q4_0", 32, 18}, {"Q4_K", 256, 144}, {"Q5_K", 256, 176}, {"Q6_K", 256, 210},
    };
    return blocks[type];
}

/* The fields of `Sums` in compute/measure.py, in its order. */
enum { SEEN, IF_ONCE, IF_TWICE, SIZE, DISTANCE, ROUNDING, MOVED, BIAS, BIAS_VARIANCE, STRAYED, AUDIT_SUMS };

typedef struct {
    double largest, gap_squares, first_squares, second_squares;
    bool is_within;
} Distance;

/* Those that round return whether every value is finite in the output's type. */
typedef struct {
    const char *name;
    bool (*convert)(Values source, Values out, size_t count, Draws draws);
    bool (*add_product)(Values source, Values out, Product product, Draws draws);
    void (*rescale_rows)(char *tile, const char *lengths, size_t rows, size_t columns);
    void (*decode)(Blocks blocks, Values out, size_t count);
    void (*decode_ggml)(const uint8_t *blocks, GgmlType type, char *out, size_t count);
    void (*audit)(const char *before, const char *exact, Values stored, Type grid, size_t count, double *);
    Distance (*compare)(Values first, Values second, size_t count, float atol, float rtol);
    void (*find_largest)(const char *values, size_t block, char *out, size_t count);
    void (*encode)(const char *values, const char *factors, size_t block, const Levels *, char *out, size_t);
    void (*count_magnitudes)(const char *values, size_t count, int high, char *counts);
    void (*elect_signs)(Voters voters, char *out, size_t count);
} Loops;

extern const Loops avx512_loops, avx2_loops, portable_loops;
