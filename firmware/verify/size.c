/* The smallest program that calls a detector. With BASELINE it calls none.
 * The build defines HEADER, N_INPUTS and MODEL(suffix), which prefixes `suffix` with the model's name. */
#include <stdint.h>

#include HEADER

/* Keeps link-time optimisation from assuming that the inputs are zero. */
#define OPAQUE __attribute__((used, externally_visible))

volatile uint16_t caller_sink;
OPAQUE MODEL(input_t) caller_inputs[N_INPUTS];
#if defined(CALL_INIT) || defined(CALL_PUSH)
OPAQUE MODEL(state_t) caller_state;
OPAQUE MODEL(result_t) caller_result;
#endif

#if MAX_BLOB_BYTES && !defined(BASELINE)
OPAQUE MODEL(model_t) caller_model;
#define CALL(function, ...) MODEL(model_##function)(&caller_model, __VA_ARGS__)
#else
#define CALL(function, ...) MODEL(function)(__VA_ARGS__)
#endif

#ifdef CALL_PROFILE
OPAQUE MODEL(profile_t) caller_profile;
OPAQUE MODEL(learner_t) caller_learner;
OPAQUE MODEL(storage_t) caller_storage;
#endif

int main(void)
{
#if MAX_BLOB_BYTES && !defined(BASELINE)
    MODEL(model_init)(&caller_model);
#ifndef WITHOUT_LOADER
    caller_sink = MODEL(model_load)(&caller_model, (const uint8_t *)caller_inputs, caller_sink);
#endif
#endif
#ifdef BASELINE
    caller_sink = (uint16_t)(uintptr_t)caller_inputs;
#endif
#ifdef CALL_SCORE
    caller_sink = CALL(score, caller_inputs);
#endif
#ifdef CALL_IS_ANOMALY
    caller_sink = CALL(is_anomaly, caller_inputs);
#endif
#ifdef CALL_INIT
    MODEL(init)(&caller_state);
    __asm__ volatile("" ::: "memory"); /* otherwise push would be compiled for a fresh state only */
#endif
#ifdef CALL_PUSH
    caller_sink = CALL(push, &caller_state, caller_inputs, &caller_result);
#endif
#ifdef CALL_PROFILE
    MODEL(profile_init)(&caller_profile);
    caller_sink = MODEL(profile_load)(&caller_profile, &caller_storage);
    caller_sink = MODEL(profile_start)(&caller_profile, &caller_learner);
    __asm__ volatile("" ::: "memory"); /* otherwise learn would be compiled for the first row only */
#if WINDOW || SMOOTH
    caller_sink = MODEL(profile_learn)(&caller_profile, &caller_learner, &caller_state, &caller_result);
#else
    caller_sink = MODEL(profile_learn)(&caller_profile, &caller_learner, caller_inputs);
#endif
    caller_sink = MODEL(profile_save)(&caller_profile, &caller_storage);
#ifdef WINDOWED
    caller_sink = MODEL(profile_push)(&caller_profile, &caller_state, caller_inputs, &caller_result);
#else
    caller_sink = MODEL(profile_is_anomaly)(&caller_profile, caller_inputs);
    caller_sink = MODEL(profile_score)(&caller_profile, caller_inputs);
#endif
#endif
    return 0;
}
