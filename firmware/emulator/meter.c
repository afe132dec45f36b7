/* The emulator updates `cycle_count` and `instruction_count`, and calls meter_record_pc before each
 * instruction. A call is measured from the function's first instruction to its return, inclusive. */

static void meter_accumulate(meter_t *meter, int sign)
{
    uint64_t index = 2 * (uint64_t)meter->started_row_count + (uint64_t)meter->active_entry - 1;
    meter->cycles[index] += sign * (int64_t)meter->cycle_count;
    meter->instructions[index] += sign * (int64_t)meter->instruction_count;
}

/* Returns true if a call starts at `pc`; the emulator must then set return_address and caller_sp. */
static int meter_record_pc(meter_t *meter, uint32_t pc)
{
    if (meter->active_entry) {
        if (pc != meter->return_address) return 0;
        meter_accumulate(meter, +1);
        meter->active_entry = 0;
    } else if (pc == meter->row_function_address) {
        meter->started_row_count++;
        meter->row_start_instruction = meter->instruction_count;
    } else if (pc == meter->entry_addresses[0] || pc == meter->entry_addresses[1]) {
        meter->active_entry = pc == meter->entry_addresses[0] ? 1 : 2;
        meter_accumulate(meter, -1);
        return 1;
    }
    return 0;
}

static void meter_record_sp(meter_t *meter, uint32_t sp)
{
    if (!meter->active_entry || sp >= meter->caller_sp) return;
    uint32_t *max_stack = &meter->max_stack[meter->active_entry - 1];
    if (meter->caller_sp - sp > *max_stack) *max_stack = meter->caller_sp - sp;
}

static int meter_is_over_limit(const meter_t *meter)
{
    return meter->instruction_count - meter->row_start_instruction > meter->instruction_limit;
}
