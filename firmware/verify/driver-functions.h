/* One adapter for each function of a detector. Each takes one row, and returns that row's size in bytes.
 * The build lists the adapters in FUNCTIONS, and defines CALL_<FUNCTION> for each. */

typedef MODEL(input_t) driver_row_t[N_INPUTS];
typedef char header_inputs_must_match_model[sizeof(driver_row_t) == INPUT_BYTES ? 1 : -1];

#if defined(BLOB_IN_FLASH) || defined(BLOB_IN_RAM)
#include "driver-model.h"
#define CALL(function, ...) MODEL(model_##function)(&driver_model, __VA_ARGS__)
#else
#define CALL(function, ...) MODEL(function)(__VA_ARGS__)
static void driver_load_blob(void) {}
#endif

#ifdef WINDOWED
static MODEL(state_t) driver_state;

static void driver_reset_state(void)
{
    /* On a board the state is uninitialized memory. */
    volatile uint8_t *bytes = (volatile uint8_t *)&driver_state;
    for (uint32_t i = 0; i < sizeof driver_state; i++) bytes[i] = 0xA5;
    MODEL(init)(&driver_state);
}

static inline uint32_t driver_call_entry_points(const void *row, driver_output_t *output)
{
    MODEL(result_t) result;
    output->ready = CALL(push, &driver_state, row, &result);
    if (output->ready) {
        output->value = result.score;
        output->anomaly = result.anomaly;
    }
    return INPUT_BYTES;
}
#else
static void driver_reset_state(void) {}

static inline uint32_t driver_call_entry_points(const void *row, driver_output_t *output)
{
    output->value = CALL(score, row);
    output->anomaly = CALL(is_anomaly, row);
    return INPUT_BYTES;
}
#endif

/* The bits of an input, as an unsigned integer. */
static inline uint32_t driver_get_bits(const MODEL(input_t) *input)
{
    uint32_t bits = 0;
    for (unsigned i = sizeof *input; i--;) bits = bits << 8 | ((const uint8_t *)input)[i];
    return bits;
}

#ifdef CALL_SET
static uint32_t driver_call_set(const void *reading, driver_output_t *output)
{
    MODEL(input_t) input;
    MODEL(set)(&input, 0, *(const float *)reading);
    output->value = driver_get_bits(&input);
    return sizeof(float);
}
#endif

#ifdef CALL_SET_INT
static uint32_t driver_call_set_int(const void *reading, driver_output_t *output)
{
    MODEL(input_t) input;
    MODEL(set_int)(&input, 0, *(const int32_t *)reading);
    output->value = driver_get_bits(&input);
    return sizeof(int32_t);
}
#endif

#ifdef CALL_SCORE_FEATURES
static uint32_t driver_call_score_features(const void *features, driver_output_t *output)
{
    output->value = CALL(score_features, features);
    return N_FEATURES * sizeof(MODEL(feature_t));
}
#endif

#ifdef CALL_FEATURES
/* A checksum of the features' bytes, or 0 if they are invalid. */
static uint32_t driver_call_features(const void *row, driver_output_t *output)
{
    MODEL(feature_t) features[N_FEATURES];
#if WINDOW || SMOOTH
    driver_call_entry_points(row, output);
    const bool valid = output->ready && MODEL(features)(&driver_state, features);
#else
    const bool valid = MODEL(features)(row, features);
#endif
    output->value = 0;
    for (uint32_t i = 0; valid && i < sizeof features; i++)
        output->value += (2 * i + 1) * (((const uint8_t *)features)[i] + 1u);
    return INPUT_BYTES;
}
#endif

#if defined(CALL_QUEUE_PROCESS) || defined(CALL_QUEUE_READ) || defined(CALL_PROFILE_QUEUE_PROCESS)
/* Returns a queue that holds `row`. A failed write shows as an overrun in the reader. */
static MODEL(queue_t) *driver_enqueue_row(const void *row)
{
    static MODEL(input_t) buffer[2 * N_INPUTS];
    static MODEL(queue_t) queue;
    if (!queue.rows) MODEL(queue_init)(&queue, buffer, 2);
    MODEL(queue_write)(&queue, row, 1);
    return &queue;
}

/* 1 + 2 x score + anomaly, or 0 if there is no result, or all ones on an overrun. */
static inline uint32_t driver_encode_result(MODEL(queue_status_t) status, const MODEL(result_t) *result)
{
    if (status == MODEL_MACRO(QUEUE_OK)) return 1 + 2 * (uint32_t)result->score + result->anomaly;
    return status == MODEL_MACRO(QUEUE_EMPTY) ? 0 : UINT32_C(0xFFFFFFFF);
}
#endif

#ifdef CALL_QUEUE_PROCESS
static uint32_t driver_call_queue_process(const void *row, driver_output_t *output)
{
    MODEL(result_t) result;
    output->value = driver_encode_result(CALL(queue_process, driver_enqueue_row(row), &driver_state, &result), &result);
    return INPUT_BYTES;
}
#endif

#ifdef CALL_QUEUE_READ
static uint32_t driver_call_queue_read(const void *row, driver_output_t *output)
{
    driver_row_t readings;
    MODEL(result_t) result;
    MODEL(queue_status_t) status = MODEL(queue_read)(driver_enqueue_row(row), &driver_state, readings);
    if (status == MODEL_MACRO(QUEUE_OK) && !CALL(push, &driver_state, readings, &result)) status = MODEL_MACRO(QUEUE_EMPTY);
    output->value = driver_encode_result(status, &result);
    return INPUT_BYTES;
}
#endif

#ifdef CALL_THRESHOLD_APPLY
/* A row is {whether to initialize, threshold, score}. The value is 2 x the status of the setter + the verdict. */
static uint32_t driver_call_threshold_apply(const void *row, driver_output_t *output)
{
    static MODEL(threshold_t) threshold;
    const uint16_t *const fields = row;
    output->value = 0;
    if (fields[0]) MODEL(threshold_init)(&threshold);
    else output->value = 2u * MODEL(threshold_set)(&threshold, fields[1]);
    output->value += MODEL(threshold_apply)(&threshold, fields[2]);
    return 3 * sizeof *fields;
}
#endif

#if defined(CALL_EXPLAIN_FEATURES)
static uint32_t driver_call_explain_features(const void *row, driver_output_t *output)
{
    MODEL(feature_t) features[N_FEATURES];
    for (unsigned i = 0; i < N_FEATURES; i++) features[i] = ((const volatile MODEL(feature_t) *)row)[i];
    output->value = (uint16_t)MODEL(explain_features)(features);
    return sizeof features;
}
#elif defined(CALL_EXPLAIN)
static uint32_t driver_call_explain(const void *row, driver_output_t *output)
{
    output->value = (uint16_t)MODEL(explain)(row);
    return INPUT_BYTES;
}
#endif

#if defined(CALL_PROFILE_LEARN) || defined(CALL_PROFILE_QUEUE_PROCESS) || defined(CALL_PROFILE_EXPLAIN)
#ifdef WINDOWED
#define PROFILE_STATE (&driver_state)
#endif

#ifdef CALL_PROFILE_QUEUE_PROCESS
static bool driver_uses_queue;

static bool driver_push_row(const MODEL(profile_t) *profile, MODEL(state_t) *state, const void *row, MODEL(result_t) *result)
{
    if (!driver_uses_queue) return MODEL(profile_push)(profile, state, row, result);
    return MODEL(profile_queue_process)(profile, driver_enqueue_row(row), state, result) == MODEL_MACRO(QUEUE_OK);
}
#define PROFILE_PUSH driver_push_row
#endif

#include "../harness/tinyforest_profile.h"

/* In the adapters for a profile, a row is a command, padded to a multiple of 4 bytes. */
static uint32_t driver_call_profile_learn(const void *command, driver_output_t *output)
{
    output->value = profile_run_command(command);
    return (sizeof(profile_command_t) + 3u) & ~3u;
}
#endif

#ifdef CALL_PROFILE_QUEUE_PROCESS
static uint32_t driver_call_profile_queue_process(const void *command, driver_output_t *output)
{
    driver_uses_queue = true;
    return driver_call_profile_learn(command, output);
}
#endif

#ifdef CALL_PROFILE_EXPLAIN
/* Explains where a command would score. Readings are then neither learnt nor tracked. */
static uint32_t driver_call_profile_explain(const void *row, driver_output_t *output)
{
    const profile_command_t *const command = row;
    const MODEL(profile_t) *const profile = &profile_harness.profile;
    if (command->operation == PROFILE_SCORE) {
        profile_features_t features;
        for (unsigned i = 0; i < sizeof features / sizeof *features; i++)
            features[i] = ((const volatile profile_command_t *)command)->operand.features[i];
        output->value = (uint16_t)PROFILE_ON_FEATURES(explain)(profile, features);
    } else if (command->operation == PROFILE_ROW) {
#if WINDOW || SMOOTH
        MODEL(result_t) result;
        const bool is_ready = MODEL(profile_push)(profile, &driver_state, command->operand.readings, &result);
        output->value = is_ready ? (uint16_t)MODEL(profile_explain)(profile, &driver_state) : UINT32_C(0xFFFFFFFF);
#else
        output->value = (uint16_t)MODEL(profile_explain)(profile, command->operand.readings);
#endif
    } else {
        return driver_call_profile_learn(row, output);
    }
    return (sizeof(profile_command_t) + 3u) & ~3u;
}
#endif

#ifdef CALL_SELF_TEST
static uint32_t driver_call_self_test(const void *unused, driver_output_t *output)
{
    (void)unused;
    output->value = MODEL(self_test)();
    return 0;
}
#endif
