/* The board's side of `tinyforest verify --on PORT`: scores rows that arrive on a serial line, and times them.
 *
 * Before including this, define
 *   MODEL(suffix), MODEL_MACRO(suffix)  `suffix` prefixed with the model's name, in lower and in upper case
 *   HARNESS_WINDOWED                    if the model takes samples through init and push
 *   HARNESS_LOADABLE                    if the model was exported with --loadable
 *   harness_write(char), harness_micros()
 * Then call harness_announce() once, and harness_receive() with every character that arrives.
 *
 * A frame is ':', bytes in hexadecimal, and a newline. Its bytes are a sequence number, a type, a payload
 * and a CRC-16/CCITT-FALSE, high byte first. Every valid request gets one reply, and a repeated request
 * gets the same reply again without running twice. No request is longer than a 64-byte receive buffer.
 */
#ifndef TINYFOREST_HARNESS_H
#define TINYFOREST_HARNESS_H

#include <stdbool.h>
#include <stdint.h>

enum {
    HARNESS_BEGIN = 'B',    /* reset the state; the reply holds the model's hash. A payload keeps a loaded blob */
    HARNESS_ROWS = 'R',     /* the next bytes of the rows; the reply has flags and a score per completed row */
    HARNESS_PROFILE = 'P',  /* the next bytes of commands for a profile; the reply has 4 bytes per completed one */
    HARNESS_TIMES = 'T',    /* the reply holds the total and the maximum microseconds of each function */
    HARNESS_BLOB = 'M',     /* a 16-bit offset, and the bytes of a blob from there */
    HARNESS_LOAD = 'N',     /* load that blob; the reply holds the status and the selected model's id */
    HARNESS_RESTARTED = 'L' /* a reply: there was no BEGIN, so the board must have restarted */
};
enum { HARNESS_READY = 1, HARNESS_ANOMALY = 2 };
enum { HARNESS_MAX_PAYLOAD = 26, HARNESS_OVERHEAD = 4, HARNESS_IDLE = 0xFF };

#ifdef HARNESS_LOADABLE
#define HARNESS_CALL(function, ...) MODEL(model_##function)(&harness.model, __VA_ARGS__)
#ifdef RAMEND /* an AVR with little RAM takes only the blobs that fit beside everything else */
#define HARNESS_BLOB_RAM ((RAMEND - RAMSTART + 1) / 8 * 5)
#else
#define HARNESS_BLOB_RAM MODEL_MACRO(MAX_BLOB_BYTES)
#endif
#else
#define HARNESS_CALL(function, ...) MODEL(function)(__VA_ARGS__)
#endif

static struct {
#ifdef HARNESS_LOADABLE
    MODEL(model_t) model;
    uint8_t blob[MODEL_MACRO(MAX_BLOB_BYTES) <= HARNESS_BLOB_RAM ? MODEL_MACRO(MAX_BLOB_BYTES) : HARNESS_BLOB_RAM];
    uint16_t blob_bytes;
#endif
    MODEL(input_t) row[MODEL_MACRO(N_INPUTS)];
#ifdef HARNESS_WINDOWED
    MODEL(state_t) state;
#endif
    uint32_t total_micros[2], max_micros[2];
    uint16_t row_bytes;
    uint8_t request[HARNESS_MAX_PAYLOAD + HARNESS_OVERHEAD], digit_count;
    uint8_t reply[HARNESS_MAX_PAYLOAD / 2 * 3 + HARNESS_OVERHEAD], reply_bytes;
    bool initialized;
} harness;

static void harness_append_reply(uint32_t value, uint8_t byte_count)
{
    for (; byte_count; byte_count--, value >>= 8) harness.reply[harness.reply_bytes++] = (uint8_t)value;
}

#if MODEL_MACRO(PROFILE_BYTES)
#ifdef HARNESS_WINDOWED
#define PROFILE_STATE (&harness.state)
#endif
#include "tinyforest_profile.h"

static void harness_consume_commands(const uint8_t *bytes, uint8_t count)
{
    static profile_command_t command;
    while (count--) {
        ((uint8_t *)&command)[harness.row_bytes++] = *bytes++;
        if (harness.row_bytes == profile_get_command_bytes((uint8_t)command.operation)) {
            harness.row_bytes = 0;
            harness_append_reply(profile_run_command(&command), 4);
        }
    }
}
#endif

static void harness_record_time(uint8_t function, uint32_t start_micros)
{
    uint32_t elapsed = harness_micros() - start_micros;
    harness.total_micros[function] += elapsed;
    if (elapsed > harness.max_micros[function]) harness.max_micros[function] = elapsed;
}

static void harness_score_row(void)
{
    uint32_t start_micros = harness_micros();
#ifdef HARNESS_WINDOWED
    MODEL(result_t) result;
    bool ready = HARNESS_CALL(push, &harness.state, harness.row, &result);
    harness_record_time(0, start_micros);
    uint16_t score = ready ? result.score : 0;
    bool anomaly = ready && result.anomaly;
#else
    bool ready = true;
    uint16_t score = HARNESS_CALL(score, harness.row);
    harness_record_time(0, start_micros);
    start_micros = harness_micros();
    bool anomaly = HARNESS_CALL(is_anomaly, harness.row);
    harness_record_time(1, start_micros);
#endif
    harness_append_reply((uint8_t)(ready * HARNESS_READY | anomaly * HARNESS_ANOMALY), 1);
    harness_append_reply(score, 2);
}

static void harness_reset_state(void)
{
    harness.initialized = true;
    harness.row_bytes = 0;
    harness.total_micros[0] = harness.total_micros[1] = 0;
    harness.max_micros[0] = harness.max_micros[1] = 0;
#ifdef HARNESS_WINDOWED
    MODEL(init)(&harness.state);
#endif
    for (const char *hash = MODEL_MACRO(MODEL_HASH); *hash; hash++) harness_append_reply((uint8_t)*hash, 1);
}

static void harness_consume_rows(const uint8_t *bytes, uint8_t count)
{
    while (count--) {
        ((uint8_t *)harness.row)[harness.row_bytes++] = *bytes++;
        if (harness.row_bytes == sizeof harness.row) {
            harness.row_bytes = 0;
            harness_score_row();
        }
    }
}

#ifdef HARNESS_LOADABLE
static void harness_handle_blob(uint8_t type, const uint8_t *payload, uint8_t payload_bytes)
{
    if (type == HARNESS_BLOB || (type == HARNESS_BEGIN && !payload_bytes)) MODEL(model_init)(&harness.model);
    if (type == HARNESS_BLOB && payload_bytes >= 2) {
        uint16_t offset = (uint16_t)(payload[0] | (unsigned)payload[1] << 8);
        for (uint8_t i = 2; i < payload_bytes && offset < sizeof harness.blob; i++) {
            harness.blob[offset++] = payload[i];
            harness.blob_bytes = offset;
        }
    }
    if (type == HARNESS_LOAD) {
        harness_append_reply(MODEL(model_load)(&harness.model, harness.blob, harness.blob_bytes), 1);
        harness_append_reply(MODEL(model_get_id)(&harness.model), 4);
    }
}
#endif

static uint16_t harness_compute_crc(const uint8_t *bytes, uint8_t count)
{
    uint16_t crc = 0xFFFF;
    while (count--) {
        crc ^= (uint16_t)((unsigned)*bytes++ << 8);
        for (uint8_t bit = 0; bit < 8; bit++) crc = (uint16_t)((unsigned)crc << 1 ^ (crc & 0x8000u ? 0x1021u : 0u));
    }
    return crc;
}

static void harness_execute_request(uint8_t sequence, uint8_t type, const uint8_t *payload, uint8_t payload_bytes)
{
    if (type != HARNESS_BEGIN && !harness.initialized) type = HARNESS_RESTARTED;
    harness.reply_bytes = 0;
    harness_append_reply(sequence, 1);
    harness_append_reply(type, 1);
#ifdef HARNESS_LOADABLE
    harness_handle_blob(type, payload, payload_bytes);
#endif
    if (type == HARNESS_BEGIN) harness_reset_state();
    if (type == HARNESS_ROWS) harness_consume_rows(payload, payload_bytes);
#if MODEL_MACRO(PROFILE_BYTES)
    if (type == HARNESS_PROFILE) harness_consume_commands(payload, payload_bytes);
#endif
    for (uint8_t function = 0; type == HARNESS_TIMES && function < 2; function++) {
        harness_append_reply(harness.total_micros[function], 4);
        harness_append_reply(harness.max_micros[function], 4);
    }
    uint16_t crc = harness_compute_crc(harness.reply, harness.reply_bytes);
    harness_append_reply((uint8_t)(crc >> 8), 1);
    harness_append_reply(crc, 1);
}

static void harness_handle_frame(uint8_t byte_count)
{
    const uint8_t *request = harness.request;
    if (byte_count < HARNESS_OVERHEAD || harness_compute_crc(request, byte_count) != 0) return;
    if (request[1] == HARNESS_BEGIN || !harness.initialized || request[0] != harness.reply[0])
        harness_execute_request(request[0], request[1], request + 2, (uint8_t)(byte_count - HARNESS_OVERHEAD));
    harness_write(':');
    for (uint8_t i = 0; i < harness.reply_bytes; i++) {
        harness_write("0123456789abcdef"[harness.reply[i] >> 4]);
        harness_write("0123456789abcdef"[harness.reply[i] & 15]);
    }
    harness_write('\n');
}

static void harness_announce(void)
{
    for (const char *text = "tinyforest harness " MODEL_MACRO(MODEL_HASH) "\n"; *text; text++) harness_write(*text);
}

static void harness_receive(char character)
{
    bool is_letter = character >= 'a' && character <= 'f';
    if (character == ':') {
        harness.digit_count = 0;
    } else if ((is_letter || (character >= '0' && character <= '9'))
               && harness.digit_count < 2 * sizeof harness.request) {
        uint8_t *target = &harness.request[harness.digit_count++ / 2];
        *target = (uint8_t)(*target << 4 | (is_letter ? character - 'a' + 10 : character - '0'));
    } else {
        if (character == '\n' && harness.digit_count % 2 == 0) harness_handle_frame(harness.digit_count / 2);
        harness.digit_count = HARNESS_IDLE;
    }
}

#endif
