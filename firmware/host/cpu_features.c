/* Reads CPUID directly: __builtin_cpu_supports needs a runtime library that not every compiler links. */
#if defined(__x86_64__) || defined(__i386__)
#include <cpuid.h>

enum { XCR0_AVX_STATE = 0x06, XCR0_AVX512_STATE = 0xE6 }; /* the registers that the OS must save */

int detect_cpu_features(void)
{
    const unsigned avx = bit_OSXSAVE | bit_AVX, avx512 = bit_AVX512F | bit_AVX512BW;
    unsigned eax, ebx, ecx, edx, xcr0;

    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & avx) != avx) return 0;
    __asm__ volatile("xgetbv" : "=a"(xcr0), "=d"(edx) : "c"(0));
    if ((xcr0 & XCR0_AVX_STATE) != XCR0_AVX_STATE) return 0;
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || !(ebx & bit_AVX2)) return 0;
    if ((xcr0 & XCR0_AVX512_STATE) != XCR0_AVX512_STATE || (ebx & avx512) != avx512) return CPU_AVX2;
    return CPU_AVX2 | CPU_AVX512BW;
}
#else
int detect_cpu_features(void)
{
    return 0;
}
#endif
