/* Runs driver.c on libsimavr, under the meter. */
#include <simavr/sim_avr.h>
#include <stdlib.h>
#include <string.h>

static void discard_log(avr_t *avr, const int level, const char *format, va_list arguments) {}

static int is_writing_port(const avr_t *avr, unsigned port)
{
    unsigned opcode = avr->flash[avr->pc] | avr->flash[avr->pc + 1] << 8;
    return (opcode & 0xFE0F) == (0xB800 | (port & 0x30) << 5 | (port & 0x0F)); /* out port, Rr */
}

static void record_caller(meter_t *meter, const avr_t *avr, uint32_t sp)
{
    uint32_t word_address = 0;
    for (unsigned i = 1; i <= avr->address_size; i++) word_address = word_address << 8 | avr->data[sp + i];
    meter->return_address = 2 * word_address;
    meter->caller_sp = sp + avr->address_size;
}

static int run_rows(avr_t *avr, meter_t *meter, const simavr_io_t *io)
{
    int sp_is_half_written = 0;
    while (avr->state == cpu_Running && avr->pc < avr->flashend && !meter_is_over_limit(meter)) {
        uint32_t sp = avr->data[R_SPL] | avr->data[R_SPH] << 8;
        if (!meter->active_entry && avr->pc == meter->row_function_address) {
            size_t row = meter->started_row_count;
            uint8_t *output = avr->data + io->output_address;
            if (row) memcpy(io->outputs + (row - 1) * io->output_bytes, output, io->output_bytes);
            if (row == io->row_count) return SIMAVR_FINISHED;
            memcpy(avr->data + io->row_address, io->rows + row * io->row_bytes, io->row_bytes);
            memset(output, 0, io->output_bytes);
        }
        if (meter_record_pc(meter, avr->pc)) record_caller(meter, avr, sp);
        if (!sp_is_half_written) {
            meter_record_sp(meter, sp);
            if (sp + 1 < io->static_data_end) return SIMAVR_TOO_LARGE;
        }
        if (is_writing_port(avr, R_SPH - 32)) sp_is_half_written = meter->active_entry;
        if (is_writing_port(avr, R_SPL - 32)) sp_is_half_written = 0;
        avr_run(avr);
        meter->cycle_count = avr->cycle;
        meter->instruction_count++;
    }
    return SIMAVR_STOPPED;
}

EXPORT int simavr_run(const char *mcu, uint8_t *flash, uint32_t flash_bytes, meter_t *meter, const simavr_io_t *io)
{
    int status = SIMAVR_TOO_LARGE;
    avr_global_logger_set(discard_log);
    avr_t *avr = avr_make_mcu_by_name(mcu);
    avr_init(avr);
    /* simavr logs an out-of-range address and then accesses it, so allocate the whole address space. */
    avr->data = realloc(avr->data, 1 << 16);
    avr->flash = realloc(avr->flash, 1 << 24);
    if (flash_bytes <= avr->flashend && io->static_data_end <= avr->ramend) {
        avr_loadcode(avr, flash, flash_bytes, 0);
        status = run_rows(avr, meter, io);
    }
    avr_terminate(avr);
    free(avr);
    return status;
}
