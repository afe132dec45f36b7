/* Loads mutations of a valid blob, each in a heap block of its exact size, and scores with those that load.
 * Usage: fuzz_loader BLOB ROWS. Prints the number of accepted and of refused mutations with a valid CRC. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { ITERATION_COUNT = 6000, ROW_COUNT = 24, LENGTH_FIELD = 8, HEADER_REGION = 34 };

static model_input_t rows[ROW_COUNT][MODEL_N_INPUTS];

static unsigned draw_below(unsigned limit)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (unsigned)(state >> 33) % limit;
}

static void repair_crc(uint8_t *blob, unsigned length)
{
    uint32_t crc = 0xFFFFFFFFu;
    blob[LENGTH_FIELD] = (uint8_t)length;
    blob[LENGTH_FIELD + 1] = (uint8_t)(length >> 8);
    for (unsigned i = 0; i < 8 * (length - 4); i++)
        crc = crc >> 1 ^ ((crc ^ (uint32_t)blob[i / 8] >> i % 8) & 1 ? 0xEDB88320u : 0);
    for (unsigned i = 0; i < 4; i++) blob[length - 4 + i] = (uint8_t)(~crc >> 8 * i);
}

static uint8_t read_byte(const uint8_t *address)
{
    return *address;
}

/* The status of loading a copy of `bytes`. A refusal must change neither the model nor the buffer. */
static model_status_t load_and_score(const uint8_t *bytes, unsigned length)
{
    uint8_t *blob = malloc(length), *buffer = calloc(length, 1);
    model_model_t model;
    memcpy(blob, bytes, length);
    model_model_init(&model);
    const model_model_t before = model;
    const model_status_t status = model_model_load(&model, blob, length);
    if (status == MODEL_STATUS_OK) {
        for (unsigned i = 0; i < ROW_COUNT; i++) {
            if (model_model_score(&model, rows[i]) == MODEL_BROKEN) continue;
            (void)model_model_is_anomaly(&model, rows[i]);
        }
    } else {
        assert(model_model_load_eeprom(&model, blob, length, read_byte, buffer) == status);
        assert(model.blob == before.blob && (!length || !buffer[0]));
    }
    free(blob);
    free(buffer);
    return status;
}

int main(int argument_count, char **arguments)
{
    static uint8_t original[MODEL_MAX_BLOB_BYTES], blob[MODEL_MAX_BLOB_BYTES + 1];
    static const uint8_t extremes[] = {0, 1, 0x3F, 0x40, 0x7F, 0x80, 0xC0, 0xFE, 0xFF};
    assert(argument_count == 3);
    const unsigned size = (unsigned)fread(original, 1, sizeof original, fopen(arguments[1], "rb"));
    assert(fread(rows, sizeof rows, 1, fopen(arguments[2], "rb")) == 1);
    assert(load_and_score(original, size) == MODEL_STATUS_OK);

    for (unsigned i = 0; i < size; i++) {
        assert(load_and_score(original, i) == MODEL_STATUS_BAD_LENGTH);
        memcpy(blob, original, size);
        blob[i] ^= (uint8_t)(1u << draw_below(8));
        const model_status_t status = load_and_score(blob, size);
        if (i < 2) assert(status == MODEL_STATUS_BAD_VERSION);
        else if (i < LENGTH_FIELD) assert(status == MODEL_STATUS_BAD_PIPELINE);
        else assert(status == MODEL_STATUS_BAD_CRC || (i < LENGTH_FIELD + 2 && status == MODEL_STATUS_BAD_LENGTH));
    }
    memcpy(blob, original, size);
    repair_crc(blob, sizeof blob);
    assert(load_and_score(blob, sizeof blob) == MODEL_STATUS_BAD_LENGTH);

    unsigned counts[2] = {0, 0};
    for (unsigned iteration = 0; iteration < ITERATION_COUNT; iteration++) {
        const unsigned length = draw_below(4) ? size : 14 + draw_below(MODEL_MAX_BLOB_BYTES - 13);
        for (unsigned i = 0; i < length; i++) blob[i] = i < size ? original[i] : (uint8_t)draw_below(256);
        for (unsigned remaining = 1u << draw_below(5); remaining; remaining--) {
            const unsigned end = draw_below(3) ? length : HEADER_REGION;
            uint8_t *const byte = &blob[LENGTH_FIELD + draw_below(end - LENGTH_FIELD)];
            const unsigned choices[] = {draw_below(256), extremes[draw_below(sizeof extremes)], *byte + 1u, *byte - 1u};
            *byte = (uint8_t)choices[draw_below(4)];
        }
        repair_crc(blob, length);
        const model_status_t status = load_and_score(blob, length);
        assert(status != MODEL_STATUS_BAD_CRC);
        counts[status != MODEL_STATUS_OK]++;
    }
    printf("%u %u\n", counts[0], counts[1]);
    return 0;
}
