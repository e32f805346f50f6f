#ifdef __x86_64__
#define LOOPS avx2_loops
#define NAME "avx2"
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define BLOCK_ROWS 6
#define BLOCK_VECTORS 2
#include <immintrin.h>
#define WIDEN_FLOAT16(halves) _mm256_cvtph_ps((__m128i)(halves))
#define NARROW_FLOAT16(values) _mm256_cvtps_ph((__m256)(values), _MM_FROUND_TO_NEAREST_INT)
#define PACK_HALVES(bits) \
    _mm_packus_epi32(_mm256_castsi256_si128((__m256i)(bits)), _mm256_extracti128_si256((__m256i)(bits), 1))
#define PICK(table, places) _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)(places))
#define SIGNS(bits) _mm256_movemask_ps((__m256)(bits))
#include "loops.h"
#endif
