/* Start-up code for a Cortex-M3 or M4 with no framework: the vector table, RAM, then main. */
#include <stdint.h>

#include "stm32.h"

/* From the linker script. */
extern uint32_t stack_top[], data_image[], data_start[], data_end[], bss_start[], bss_end[];

int main(void);

static void halt(void)
{
    for (;;) {
    }
}

void on_reset(void)
{
#ifdef __ARM_FP
    REGISTER(0xE000ED88) |= 0xFu << 20; /* CPACR: enable the floating-point unit */
    __asm__ volatile("dsb; isb");
#endif
    const uint32_t *source = data_image;
    for (volatile uint32_t *target = data_start; target < data_end;) *target++ = *source++;
    for (volatile uint32_t *target = bss_start; target < bss_end;) *target++ = 0;
    main();
    halt();
}

__attribute__((section(".vectors"), used)) static const struct {
    uint32_t *stack;
    void (*handlers[15])(void);
} vectors = {stack_top, {on_reset, halt, halt, halt, halt, halt, 0, 0, 0, 0, halt, halt, 0, halt, stm32_on_tick}};
