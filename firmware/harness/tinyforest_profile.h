/* Runs the commands with which `tinyforest verify` proves learning: on the host, in an emulator and on a board.
 * Before including this, define MODEL(suffix), MODEL_MACRO(suffix) and, if the model takes samples through
 * push, PROFILE_STATE as a pointer to its state. PROFILE_PUSH may name a replacement for profile_push.
 */
#ifndef TINYFOREST_PROFILE_H
#define TINYFOREST_PROFILE_H

#include <stdbool.h>
#include <stdint.h>

#if MODEL_MACRO(N_FEATURES)
#define PROFILE_ON_FEATURES(verb) MODEL(profile_##verb##_features)
typedef MODEL(feature_t) profile_features_t[MODEL_MACRO(N_FEATURES)];
#else
#define PROFILE_ON_FEATURES(verb) MODEL(profile_##verb)
typedef MODEL(input_t) profile_features_t[MODEL_MACRO(N_INPUTS)];
#endif

enum {
    PROFILE_INIT,
    PROFILE_START,
    PROFILE_SAVE, /* the result is the CRC that was written, plus the slot and the status */
    PROFILE_LOAD,
    PROFILE_ROW,   /* scores, learns and tracks the readings; the result is statuses, verdict and score */
    PROFILE_LEARN, /* this and the next two take features */
    PROFILE_SCORE,
    PROFILE_TRACK
};

typedef struct {
    uint32_t operation;
    union {
        MODEL(input_t) readings[MODEL_MACRO(N_INPUTS)];
        profile_features_t features;
    } operand;
} profile_command_t;

static struct {
    MODEL(profile_t) profile;
    MODEL(learner_t) learner;
    uint8_t written_slot; /* 2 if none. To save RAM, that slot reads as the profile itself. */
} profile_harness;

static inline uint16_t profile_get_command_bytes(uint8_t operation)
{
    const uint16_t reading_bytes = sizeof(MODEL(input_t)) * MODEL_MACRO(N_INPUTS);
    return (uint16_t)(4 + (operation < PROFILE_ROW ? 0 : operation == PROFILE_ROW ? reading_bytes : sizeof(profile_features_t)));
}

static uint8_t profile_read_storage(void *context, uint8_t slot, uint16_t offset)
{
    return slot == profile_harness.written_slot ? ((const uint8_t *)context)[offset] : 0xFF;
}

static void profile_write_storage(void *context, uint8_t slot, const uint8_t *bytes, uint16_t size)
{
    profile_harness.written_slot = bytes == context && size == sizeof profile_harness.profile ? slot : 2;
}

#ifndef PROFILE_PUSH
#define PROFILE_PUSH MODEL(profile_push)
#endif

static uint32_t profile_process_readings(const MODEL(input_t) *readings)
{
    MODEL(profile_t) *const profile = &profile_harness.profile;
#ifdef PROFILE_STATE
    MODEL(result_t) result;
    if (!PROFILE_PUSH(profile, PROFILE_STATE, readings, &result)) return UINT32_C(0xFFFFFFFF);
    const uint32_t verdict = result.score | (uint32_t)result.anomaly << 16;
#else
    const uint32_t verdict = MODEL(profile_score)(profile, readings) | (uint32_t)MODEL(profile_is_anomaly)(profile, readings) << 16;
#endif
#if MODEL_MACRO(WINDOW) || MODEL_MACRO(SMOOTH)
    const uint32_t learn_status = MODEL(profile_learn)(profile, &profile_harness.learner, PROFILE_STATE, &result);
    const uint32_t track_status = MODEL(profile_track)(profile, PROFILE_STATE, &result);
#else
    const uint32_t learn_status = MODEL(profile_learn)(profile, &profile_harness.learner, readings);
    const uint32_t track_status = MODEL(profile_track)(profile, readings);
#endif
    return verdict | learn_status << 20 | track_status << 24;
}

static uint32_t profile_run_command(const profile_command_t *command)
{
    MODEL(profile_t) *const profile = &profile_harness.profile;
    static const MODEL(storage_t) storage = {profile_read_storage, profile_write_storage, &profile_harness.profile};
    uint32_t result = 0;
    if (command->operation != PROFILE_SAVE && command->operation != PROFILE_LOAD) profile_harness.written_slot = 2;
    switch (command->operation) {
    case PROFILE_INIT:
        MODEL(profile_init)(profile);
        return 0;
    case PROFILE_START:
        return MODEL(profile_start)(profile, &profile_harness.learner);
    case PROFILE_SAVE:
        result = MODEL(profile_save)(profile, &storage);
        for (uint8_t i = 0; i < 4; i++) result += (uint32_t)profile->crc[i] << 8 * i;
        return result + profile_harness.written_slot;
    case PROFILE_LOAD:
        return MODEL(profile_load)(profile, &storage);
    case PROFILE_ROW:
        return profile_process_readings(command->operand.readings);
    case PROFILE_LEARN:
        return PROFILE_ON_FEATURES(learn)(profile, &profile_harness.learner, command->operand.features);
    case PROFILE_SCORE:
        return PROFILE_ON_FEATURES(score)(profile, command->operand.features);
    default:
        return PROFILE_ON_FEATURES(track)(profile, command->operand.features);
    }
}

#endif
