/* SIMD detection for inference/native/library.py. cffi parses this file, so it has no preprocessor lines. */

enum { CPU_AVX2 = 1, CPU_AVX512BW = 2 };

/* Returns the CPU_ flags that both the CPU and the operating system support; 0 on other architectures. */
EXPORT int detect_cpu_features(void);
