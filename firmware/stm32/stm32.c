/* Build with -DSTM32_SERIES=1, 2 or 4. */
#include "stm32.h"

#if STM32_SERIES == 1
#define MHZ 8u
#define USART1 0x40013800u

static void configure_usart_pins(void)
{
    REGISTER(0x40021018) |= 1u << 14 | 1u << 2;                       /* RCC_APB2ENR: USART1, port A */
    REGISTER(0x40010804) = (REGISTER(0x40010804) & ~0xFF0u) | 0x4B0u; /* GPIOA_CRH: 9 alternate, 10 input */
}
#elif STM32_SERIES == 2 || STM32_SERIES == 4
#define MHZ 16u
#define USART1 0x40011000u

static void configure_usart_pins(void)
{
    REGISTER(0x40023830) |= 1u << 1;     /* RCC_AHB1ENR: port B */
    REGISTER(0x40023844) |= 1u << 4;     /* RCC_APB2ENR: USART1 */
    REGISTER(0x40020420) |= 0x77u << 24; /* GPIOB_AFRL: function 7 on pins 6 and 7 */
    REGISTER(0x40020400) |= 0xAu << 12;  /* GPIOB_MODER: both alternate */
}
#else
#error "define STM32_SERIES as 1, 2 or 4"
#endif

#define USART_SR REGISTER(USART1)
#define USART_DR REGISTER(USART1 + 0x04)
#define USART_BRR REGISTER(USART1 + 0x08)
#define USART_CR1 REGISTER(USART1 + 0x0C)
#define SYSTICK_CTRL REGISTER(0xE000E010)
#define SYSTICK_LOAD REGISTER(0xE000E014)
#define SYSTICK_VAL REGISTER(0xE000E018)

enum { SR_RXNE = 1 << 5, SR_TXE = 1 << 7, CR1_RE = 1 << 2, CR1_TE = 1 << 3, CR1_UE = 1 << 13 };

static volatile uint32_t milliseconds;

void stm32_begin(uint32_t baud)
{
    configure_usart_pins();
    USART_BRR = (MHZ * 1000000u + baud / 2) / baud;
    USART_CR1 = CR1_UE | CR1_TE | CR1_RE;
    SYSTICK_LOAD = MHZ * 1000u - 1;
    SYSTICK_VAL = 0;
    SYSTICK_CTRL = 7; /* count the processor's clock, and interrupt */
}

void stm32_write(char character)
{
    while (!(USART_SR & SR_TXE)) {
    }
    USART_DR = (uint8_t)character;
}

char stm32_read(void)
{
    while (!(USART_SR & SR_RXNE)) {
    }
    return (char)USART_DR;
}

void stm32_on_tick(void)
{
    milliseconds++;
}

uint32_t stm32_micros(void)
{
    static uint32_t last_micros;
    uint32_t tick_count, counter;
    do {
        tick_count = milliseconds;
        counter = SYSTICK_VAL;
    } while (tick_count != milliseconds);
    /* The counter can wrap before its interrupt is taken, and the result must be monotonic. */
    const uint32_t now = tick_count * 1000u + (SYSTICK_LOAD - counter) / MHZ;
    if (last_micros - now > 1000u) last_micros = now;
    return last_micros;
}
