/* The 128-bit vectors that every processor of an architecture has. */

#define LOOPS portable_loops
#define TARGET
#define LANES 4
#define BLOCK_ROWS 4
#ifdef __aarch64__
#define NAME "neon"
#define BLOCK_VECTORS 4
#else
#define NAME "portable"
#define BLOCK_VECTORS 2
#endif
#include "loops.h"
