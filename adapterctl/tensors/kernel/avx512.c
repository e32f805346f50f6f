#ifdef __x86_64__
#define LOOPS avx512_loops
#define NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define LANES 16
#define BLOCK_ROWS 4
#define BLOCK_VECTORS 4
#include <immintrin.h>
#define WIDEN_FLOAT16(halves) _mm512_cvtph_ps((__m256i)(halves))
#define NARROW_FLOAT16(values) _mm512_cvtps_ph((__m512)(values), _MM_FROUND_TO_NEAREST_INT)
#define PICK(table, places) _mm512_permutexvar_ps((__m512i)(places), _mm512_loadu_ps(table))
#define SIGNS(bits) _mm512_movepi32_mask((__m512i)(bits))
#include "loops.h"
#endif
