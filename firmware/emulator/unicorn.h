/* The part of Unicorn 2's C API that toolchain/emulator.py calls. Each returns 0 on success. */
int uc_open(int architecture, int mode, void **engine);
int uc_close(void *engine);
int uc_ctl(void *engine, int control, ...);
int uc_mem_map(void *engine, uint64_t address, uint64_t size, uint32_t permissions);
int uc_mem_read(void *engine, uint64_t address, void *bytes, uint64_t size);
int uc_mem_write(void *engine, uint64_t address, const void *bytes, uint64_t size);
int uc_reg_read(void *engine, int id, void *value);
int uc_reg_write(void *engine, int id, const void *value);
int uc_hook_add(void *engine, size_t *handle, int type, void *callback, void *data, uint64_t begin, uint64_t end, ...);
int uc_emu_start(void *engine, uint64_t begin, uint64_t until, uint64_t timeout, size_t count);
int uc_emu_stop(void *engine);

/* Must match TIMING_DTYPE in toolchain/timing.py. */
typedef struct {
    uint8_t bytes, cycles;
    uint8_t branch_cycles; /* added when the branch is taken */
    uint8_t writes_sp;
} timing_t;

typedef struct {
    meter_t *meter;
    const timing_t *timings; /* indexed by address / 2 */
    uint32_t timing_count;
    int (*read_register)(void *engine, int id, void *value);
    int (*stop_engine)(void *engine);
    int link_register, stack_register;

    uint32_t next_pc, branch_cycles, wrote_sp; /* of the previous instruction */
} hook_t;

EXPORT void on_instruction(void *engine, uint64_t address, uint32_t bytes, hook_t *hook);
