/* Unicorn's instruction hook. In Python it would be a hundred times slower. */

static uint32_t read_register(const hook_t *hook, void *engine, int id)
{
    uint64_t value = 0;
    hook->read_register(engine, id, &value);
    return (uint32_t)value;
}

/* Adds the cycles of a taken branch, or of the instructions skipped between the previous one and `pc`. */
static void add_transition_cycles(hook_t *hook, uint32_t pc)
{
    meter_t *meter = hook->meter;
    if (pc != hook->next_pc && hook->branch_cycles) {
        meter->cycle_count += hook->branch_cycles;
        return;
    }
    /* Unicorn does not call the hook for instructions that an IT block skips. Each takes a cycle. */
    uint32_t address = hook->next_pc;
    for (; address && address < pc && hook->timings[address / 2].bytes; address += hook->timings[address / 2].bytes) {
        meter->cycle_count++;
        meter->instruction_count++;
    }
}

EXPORT void on_instruction(void *engine, uint64_t address, uint32_t bytes, hook_t *hook)
{
    meter_t *meter = hook->meter;
    uint32_t pc = (uint32_t)address;
    if (pc / 2 >= hook->timing_count || meter_is_over_limit(meter)) {
        hook->stop_engine(engine);
        return;
    }
    add_transition_cycles(hook, pc);
    if (meter_record_pc(meter, pc)) {
        meter->return_address = read_register(hook, engine, hook->link_register) & ~1u;
        meter->caller_sp = read_register(hook, engine, hook->stack_register);
    }
    if (hook->wrote_sp) meter_record_sp(meter, read_register(hook, engine, hook->stack_register));

    const timing_t *timing = &hook->timings[pc / 2];
    meter->cycle_count += timing->cycles;
    meter->instruction_count++;
    hook->next_pc = pc + bytes;
    hook->branch_cycles = timing->branch_cycles;
    hook->wrote_sp = timing->writes_sp;
}
