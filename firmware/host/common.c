/* Precedes every other source file in this directory. */
#define FOR_EACH_ROW(r) for (int r = 0; r < BLOCK_ROWS; r++)

#if defined(__AVX512BW__)
enum { VECTOR_BYTES = 64 };
#elif defined(__AVX2__)
enum { VECTOR_BYTES = 32 };
#else
enum { VECTOR_BYTES = 16 };
#endif
