/* Loads the blob of `verify --blob`, whose bytes the build writes to driver-blob.inc. */
#ifdef __AVR__
#include <avr/pgmspace.h>
#else
#define PROGMEM
#define pgm_read_byte(address) (*(address))
#endif

static const uint8_t driver_blob[] PROGMEM = {
#include "driver-blob.inc"
};
static MODEL(model_t) driver_model;

#ifdef BLOB_IN_RAM
static uint8_t driver_read_byte(const uint8_t *address)
{
    return pgm_read_byte(address);
}
#endif

/* A refused blob stops the run, which would otherwise score with the built-in one. */
static void driver_load_blob(void)
{
    MODEL(model_init)(&driver_model);
#ifdef BLOB_IN_RAM
    static uint8_t buffer[sizeof driver_blob];
    if (MODEL(model_load_eeprom)(&driver_model, driver_blob, sizeof driver_blob, driver_read_byte, buffer)) __builtin_trap();
#else
    if (MODEL(model_load_flash)(&driver_model, driver_blob, sizeof driver_blob)) __builtin_trap();
#endif
}
