/* An Arduino on simavr, with its UART on the pseudo-terminal that is our standard input.
 * Like the real one, it resets whenever the port is opened, and starts in its bootloader if it has one.
 *
 *     avr_board MCU FLASH.bin START_ADDRESS DROP_INTERVAL     (0 drops no bytes)
 *
 * It prints "closed" each time the port is closed.
 */
#include <poll.h>
#include <simavr/avr_uart.h>
#include <simavr/sim_avr.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { HZ = 16000000, MCUSR = 0x54, EXTERNAL_RESET = 2, IDLE_THRESHOLD = 5 };

static long drop_interval, byte_count, idle_milliseconds;
static int uart_is_full;

static int should_drop_byte(void)
{
    idle_milliseconds = 0;
    return drop_interval && ++byte_count % drop_interval == 0;
}

static void on_output(avr_irq_t *irq, uint32_t value, void *unused)
{
    char byte = (char)value;
    if (!should_drop_byte() && write(0, &byte, 1) < 0) exit(1);
}

static void on_flow(avr_irq_t *irq, uint32_t value, void *full)
{
    if (value) uart_is_full = full != NULL;
}

int main(int argc, char **argv)
{
    avr_t *avr = avr_make_mcu_by_name(argv[1]);
    avr_init(avr);
    avr->frequency = HZ;
    avr->codeend = (uint32_t)fread(avr->flash, 1, avr->flashend + 1, fopen(argv[2], "rb"));
    avr->reset_pc = (uint32_t)atol(argv[3]);
    drop_interval = atol(argv[4]);

    uint32_t no_flags = 0;
    avr_irq_t *uart = avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), 0);
    avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &no_flags);
    avr_irq_register_notify(uart + UART_IRQ_OUTPUT, on_output, NULL);
    avr_irq_register_notify(uart + UART_IRQ_OUT_XON, on_flow, NULL);
    avr_irq_register_notify(uart + UART_IRQ_OUT_XOFF, on_flow, uart);

    for (int was_open = 0;; idle_milliseconds++) {
        struct pollfd port = {0, POLLIN, 0};
        poll(&port, 1, idle_milliseconds > IDLE_THRESHOLD); /* in real time when idle, and faster when busy */
        if (port.revents & POLLHUP) {
            if (was_open) puts("closed"), fflush(stdout);
            was_open = 0;
            usleep(1000);
            continue;
        }
        if (!was_open++) {
            usleep(100000); /* models the reset pulse and the oscillator's start-up */
            avr_reset(avr);
            avr->data[MCUSR] = EXTERNAL_RESET;
            uart_is_full = 0;
        }
        for (unsigned char byte; !uart_is_full && poll(&port, 1, 0) > 0 && read(0, &byte, 1) == 1;)
            if (!should_drop_byte()) avr_raise_irq(uart + UART_IRQ_INPUT, byte);
        for (int i = 0; i < HZ / 1500; i++) avr_run(avr); /* about a millisecond */
    }
}
