#ifdef __x86_64__
#define LOOPS avx512_loops
#define NAME "avx512"
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define LANES 16
#define BLOCK_ROWS 4
#define BLOCK_VECTORS 4
#include "loops.h"
#endif
