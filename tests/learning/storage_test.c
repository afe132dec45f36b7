/* Saves and loads the profiles of the export `unit`. Prints the line of the first failed check. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "unit.c"

#define CHECK(condition) do { if (!(condition)) { fprintf(stderr, "line %d\n", __LINE__); exit(1); } } while (0)

static uint8_t slots[2][UNIT_PROFILE_BYTES];
static unsigned remaining_steps; /* until the power is cut */
static int erases_first;

static uint8_t read_storage(void *context, uint8_t slot, uint16_t offset)
{
    (void)context;
    return slots[slot][offset];
}

/* The byte at which the power is cut gets a random value. */
static void write_byte(uint8_t *cell, uint8_t value)
{
    if (remaining_steps) *cell = --remaining_steps ? value : (uint8_t)rand();
}

static void write_storage(void *context, uint8_t slot, const uint8_t *bytes, uint16_t size)
{
    (void)context;
    for (unsigned i = 0; erases_first && i < size; i++) write_byte(&slots[slot][i], 0xFF);
    for (unsigned i = 0; i < size; i++) write_byte(&slots[slot][i], bytes[i]);
}

static const unit_storage_t storage = {read_storage, write_storage, NULL};

static void fill_row(unit_input_t *x)
{
    static const float centers[] = {0, 2, 40, 1000}, spans[] = {1, 0.01f, 3, 20};
    for (unsigned i = 0; i < 4; i++) x[i] = centers[i] + spans[i] * (float)(rand() % 2001 - 1000) / 500;
}

static unit_status_t learn_state(unit_profile_t *profile, unsigned row_count)
{
    unit_learner_t learner;
    unit_input_t x[UNIT_N_INPUTS];
    unit_status_t status = unit_profile_start(profile, &learner);
    while (row_count--) {
        fill_row(x);
        status = unit_profile_learn(profile, &learner, x);
    }
    return status;
}

static int have_same_content(const unit_profile_t *a, const unit_profile_t *b)
{
    return !memcmp(&a->state_count, &b->state_count, UNIT_PROFILE_BYTES - 10);
}

/* 300 generations, so that the sequence number wraps. Each saves a profile that was started afresh. */
static void test_power_cuts(void)
{
    unit_profile_t old, new, loaded;
    uint8_t before[sizeof slots];
    memset(slots, 0xFF, sizeof slots);
    unit_profile_init(&old);
    for (unsigned generation = 0; generation < 300; generation++, old = new) {
        unit_profile_init(&new);
        CHECK(learn_state(&new, 100) == UNIT_STATUS_OK && !have_same_content(&old, &new));
        memcpy(before, slots, sizeof slots);
        const unsigned last_step = 2 * UNIT_PROFILE_BYTES + 1;
        for (unsigned step = generation < 4 || generation / 4 == 64 ? 0 : last_step; step <= last_step; step++) {
            memcpy(slots, before, sizeof slots);
            remaining_steps = step;
            const unit_status_t saved = unit_profile_save(&new, &storage);
            CHECK(saved == UNIT_STATUS_OK || (saved == UNIT_STATUS_STORAGE_ERROR && step < last_step));
            unit_profile_init(&loaded);
            const int is_blank = generation == 0 && saved != UNIT_STATUS_OK;
            CHECK(unit_profile_load(&loaded, &storage) == (is_blank ? UNIT_STATUS_BAD_CRC : UNIT_STATUS_OK));
            CHECK(have_same_content(&loaded, saved == UNIT_STATUS_OK ? &new : &old));
        }
    }
}

static void store_with_crc(const unit_profile_t *profile)
{
    unit_profile_t copy = *profile;
    memset(slots, 0xFF, sizeof slots);
    remaining_steps = ~0u;
    unit_profile_save(&copy, &storage);
}

static void test_refusals(void)
{
    unit_profile_t profile, foreign, before;
    unit_profile_init(&profile);
    for (unsigned state = 0; state < UNIT_PROFILE_MAX_STATES; state++)
        CHECK(learn_state(&profile, state ? 100 : 40000) == UNIT_STATUS_OK);
    before = profile;
    CHECK(learn_state(&profile, 0) == UNIT_STATUS_FULL && learn_state(&profile, 1) == UNIT_STATUS_FULL);
    for (unsigned index = 0; index < sizeof profile.header; index++) {
        unit_profile_init(&foreign);
        foreign.header[index] ^= 1;
        store_with_crc(&foreign);
        CHECK(unit_profile_load(&profile, &storage) == (index ? UNIT_STATUS_BAD_PIPELINE : UNIT_STATUS_BAD_VERSION));
    }
    CHECK(!memcmp(&profile, &before, sizeof profile));
}

/* The sanitizers check this one. */
static void test_random_content(void)
{
    unit_profile_t profile;
    unit_input_t x[UNIT_N_INPUTS];
    for (unsigned trial = 0; trial < 500; trial++) {
        unit_profile_init(&profile);
        for (unsigned i = sizeof profile.header; i < sizeof profile; i++)
            ((uint8_t *)&profile)[i] = (uint8_t)(rand() % 4 ? rand() : rand() % 2 * 0xFF);
        profile.state_count %= 6;
        store_with_crc(&profile);
        CHECK(unit_profile_load(&profile, &storage) == UNIT_STATUS_OK);
        fill_row(x);
        unit_profile_score(&profile, x);
        unit_profile_track(&profile, x);
        learn_state(&profile, 20);
    }
}

int main(void)
{
    for (erases_first = 0; erases_first < 2; erases_first++) test_power_cuts();
    test_refusals();
    test_random_content();
    return 0;
}
