/* The driver's interface. cffi parses this file too, so it has no preprocessor directives.
 * The hyphens in this directory's header names keep them from shadowing a model's NAME.h. */

/* Must match OUTPUT_DTYPE in toolchain/driver.py. */
typedef struct {
    uint32_t value;
    uint8_t anomaly;
    uint8_t ready; /* `value` is valid */
    uint8_t done;  /* the calls returned */
    uint8_t padding;
} driver_output_t;

EXPORT void driver_run_rows(const void *rows, uint32_t row_count, void *outputs, uint32_t function_index);
