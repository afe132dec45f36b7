enum { SIMAVR_FINISHED, SIMAVR_STOPPED, SIMAVR_TOO_LARGE };

/* Host buffers, and the addresses of their one-row counterparts in the AVR's RAM. */
typedef struct {
    const uint8_t *rows;
    uint8_t *outputs;
    uint32_t row_count, row_address, row_bytes, output_address, output_bytes;
    uint32_t static_data_end; /* the stack must stay above this address */
} simavr_io_t;

EXPORT int simavr_run(const char *mcu, uint8_t *flash, uint32_t flash_bytes, meter_t *meter, const simavr_io_t *io);
