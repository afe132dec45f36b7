/* Calls a detector on each input row, on the host and in the emulators alike.
 * The build defines HEADER, N_INPUTS and MODEL(suffix), which prefixes `suffix` with the model's name. */
#include <stdbool.h>
#include <stdint.h>

#include HEADER

#include "driver-api.h"
#include "driver-functions.h"

/* Returns the size of the row in bytes. The emulators count rows by the calls of this function. */
__attribute__((noinline)) uint32_t driver_run_row(const void *row, driver_output_t *output, uint32_t function_index)
{
    static uint32_t (*const functions[])(const void *, driver_output_t *) = {FUNCTIONS};
    output->ready = true;
    uint32_t row_bytes = functions[function_index](row, output);
    output->done = true;
    return row_bytes;
}

#ifdef __AVR__
/* RAM holds one row, which the emulator replaces before each call. */
uint8_t driver_row[ROW_BYTES];
driver_output_t driver_output;

int main(void)
{
    driver_load_blob();
    driver_reset_state();
    for (;;) driver_run_row(driver_row, &driver_output, 0);
}
#else
EXPORT void driver_run_rows(const void *rows, uint32_t row_count, void *outputs, uint32_t function_index)
{
    const uint8_t *row = rows;
    driver_output_t *output = outputs;
    driver_load_blob();
    driver_reset_state();
    while (row_count--) row += driver_run_row(row, output++, function_index);
}
#endif
