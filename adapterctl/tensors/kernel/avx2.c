#ifdef __x86_64__
#define LOOPS avx2_loops
#define NAME "avx2"
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define BLOCK_ROWS 6
#define BLOCK_VECTORS 2
#include "loops.h"
#endif
