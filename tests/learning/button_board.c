/* An Uno on simavr, with a button on pin 2 and its UART on our standard output.
 *
 *     button_board FLASH.bin EEPROM.bin LINE_COUNT
 *
 * The button is held until a line starts with "learnt". The board is then reset, and runs until it has printed
 * LINE_COUNT more lines. Its EEPROM is written to EEPROM.bin.
 */
#include <simavr/avr_eeprom.h>
#include <simavr/avr_ioport.h>
#include <simavr/avr_uart.h>
#include <simavr/sim_avr.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HZ = 16000000, MAX_SECONDS = 20, EEPROM_BYTES = 1024 };

static char line[80];
static int line_length, line_count, has_learnt;

static void on_output(avr_irq_t *irq, uint32_t value, void *unused)
{
    putchar((char)value);
    if (line_length < (int)sizeof line) line[line_length++] = (char)value;
    if (value != '\n') return;
    line_count += has_learnt;
    has_learnt |= !strncmp(line, "learnt", 6);
    line_length = 0;
}

int main(int argc, char **argv)
{
    avr_t *avr = avr_make_mcu_by_name("atmega328p");
    avr_init(avr);
    avr->frequency = HZ;
    avr->codeend = (uint32_t)fread(avr->flash, 1, avr->flashend + 1, fopen(argv[1], "rb"));
    uint32_t no_flags = 0;
    avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &no_flags);
    avr_irq_register_notify(avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), UART_IRQ_OUTPUT), on_output, NULL);
    avr_irq_t *button = avr_io_getirq(avr, AVR_IOCTL_IOPORT_GETIRQ('D'), 2);

    for (int was_reset = 0; line_count < atoi(argv[3]);) {
        if (avr->cycle > (avr_cycle_count_t)MAX_SECONDS * HZ) return 1;
        if (has_learnt && !was_reset++) avr_reset(avr);
        for (int i = 0; i < 16; i++) {
            if (!has_learnt) avr_raise_irq(button, 0); /* otherwise the pull-up wins */
            if (avr_run(avr) == cpu_Crashed) return 2;
        }
    }
    uint8_t bytes[EEPROM_BYTES];
    avr_eeprom_desc_t eeprom = {bytes, 0, sizeof bytes};
    avr_ioctl(avr, AVR_IOCTL_EEPROM_GET, &eeprom);
    fwrite(bytes, 1, sizeof bytes, fopen(argv[2], "wb"));
    return 0;
}
