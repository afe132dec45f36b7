/* `tinyforest doctor` builds this to test the host compiler. */
#include <stdint.h>

EXPORT int32_t compiler_works = 1;
