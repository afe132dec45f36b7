/* A serial line and a clock on an STM32F1, F2 or F4, running from its internal oscillator.
 * USART1 is on PA9 (TX) and PA10 (RX) of an F1, and on PB6 (TX) and PB7 (RX) of the others. */
#ifndef TINYFOREST_STM32_H
#define TINYFOREST_STM32_H

#include <stdint.h>

#define REGISTER(address) (*(volatile uint32_t *)(address))

void stm32_begin(uint32_t baud);
void stm32_write(char character);
char stm32_read(void); /* blocks until a character arrives */
uint32_t stm32_micros(void);
void stm32_on_tick(void);

#endif
