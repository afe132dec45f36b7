/* Runs on the host, beside an emulator, and measures each call of the detector's entry points.
 * cffi parses this directory's headers too, so they have no preprocessor directives. */
typedef struct {
    uint32_t entry_addresses[2];
    uint32_t row_function_address; /* of driver_run_row */
    int64_t *cycles;               /* (rows + 1) x entry points; index 0 is for calls before the first row */
    int64_t *instructions;         /* same shape */
    uint32_t max_stack[2];         /* bytes, for each entry point */
    volatile uint32_t started_row_count;
    volatile uint64_t instruction_limit; /* per row */

    uint64_t cycle_count, instruction_count, row_start_instruction;
    int active_entry; /* 1 + the index of the running entry point, or 0 */
    uint32_t return_address, caller_sp;
} meter_t;
