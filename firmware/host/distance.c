/* Scores the distance term, one block of rows at a time. distance/term.py defines the integers.
 *
 * A squared distance is |w|^2 - 2 w.p + |p|^2, modulo 2^32. Two 16-bit values share each 32-bit lane, because
 * x86 multiplies and adds such a pair in one instruction.
 */
#if defined(__SSE2__)
#include <immintrin.h>
#endif

enum { WHITENING_SHIFT = 7, DISTANCE_FLOOR = 4, GAIN_SHIFT = 6, MAX_DISTANCE = (1 << 24) - 1 };
enum { LOG_FRACTION_BITS = 8, LOG_DISTANCE_GAIN = 8, OVERSHOOT_SHIFT = 2 };
enum { OUT_OF_RANGE_SCORE = 57344, MAX_VALID_SCORE = 65534, INVALID_SCORE = 65535 };
/* A row with this |w|^2 saturates every distance. Below it, no squared distance reaches 2^32. */
enum { MAX_NORM = 1 << 30 };

typedef uint32_t vector_t __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef int32_t codes_t[BLOCK_ROWS];
typedef uint32_t pairs_t[BLOCK_ROWS];

/* In each lane: the product of the signed lower halves, plus that of the upper halves. */
static vector_t multiply_pairs(vector_t a, vector_t b)
{
#if defined(__AVX512BW__)
    return (vector_t)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    return (vector_t)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__)
    return (vector_t)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    typedef int32_t signed_t __attribute__((vector_size(VECTOR_BYTES)));
    const signed_t lower = ((signed_t)(a << 16) >> 16) * ((signed_t)(b << 16) >> 16);
    return (vector_t)(lower + ((signed_t)a >> 16) * ((signed_t)b >> 16));
#endif
}

static uint32_t find_minimum(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

static void read_values(const rows_t *rows, const char *data, int count, double *restrict values)
{
    const ptrdiff_t stride = rows->row_stride;

    if (rows->type == INT16) {
        for (int r = 0; r < count; r++) values[r] = *(const int16_t *)(data + r * stride);
    } else if (rows->type == INT32) {
        for (int r = 0; r < count; r++) values[r] = *(const int32_t *)(data + r * stride);
    } else {
        for (int r = 0; r < count; r++) values[r] = *(const float *)(data + r * stride);
    }
}

/* Writes the codes of one feature, clamped to its alarm limits, and adds the rest to `overshoot`. */
static void encode_values(const distance_term_t *term, int32_t feature, const double *restrict values,
                          int32_t *restrict codes, int32_t *restrict overshoot, double *restrict violations)
{
    const double min_value = term->min_value[feature], max_value = term->max_value[feature];
    const double scale = term->scale[feature];
    const int32_t center = term->center[feature], low = term->low[feature], high = term->high[feature];

    FOR_EACH_ROW(r) {
        double value = values[r] > min_value ? values[r] : min_value; /* also replaces NaN */
        value = value < max_value ? value : max_value;
        violations[r] += value != values[r] ? 1.0 : 0.0;
        const int32_t code = (int32_t)(value * scale) - center, floored = code > low ? code : low;
        codes[r] = floored < high ? floored : high;
        overshoot[r] += code < codes[r] ? codes[r] - code : code - codes[r];
    }
}

static void whiten_codes(const distance_term_t *term, codes_t *codes, pairs_t *whitened,
                         int32_t *restrict norms)
{
    const int32_t *feature = term->term_features, *weight = term->term_weights;

    for (int32_t d = 0; d < term->dimension_count; d++) {
        uint32_t *pairs = whitened[d / 2];
        int32_t sum[BLOCK_ROWS] = {0};
        for (int32_t t = 0; t < term->terms_per_dimension; t++, feature++, weight++) {
            if (*weight) FOR_EACH_ROW(r) sum[r] += *weight * codes[*feature][r];
        }
        FOR_EACH_ROW(r) {
            const int32_t value = sum[r] >> WHITENING_SHIFT, norm = norms[r] + value * value;
            norms[r] = norm < MAX_NORM ? norm : MAX_NORM;
            pairs[r] = d % 2 ? pairs[r] | (uint32_t)value << 16 : (uint32_t)value & 0xFFFF;
        }
    }
}

static void sum_products(const vector_t *whitened, const uint32_t *prototype, int32_t count, vector_t *sums)
{
    enum { VECTOR_COUNT = sizeof(pairs_t) / VECTOR_BYTES };
    enum { UNROLL = VECTOR_COUNT < 8 ? VECTOR_COUNT : 8 }; /* vectors that stay in registers */

    for (int start = 0; start < VECTOR_COUNT; start += UNROLL) {
        vector_t sum[UNROLL] = {{0}};
        for (int32_t i = 0; i < count; i++) {
            const vector_t *values = whitened + i * VECTOR_COUNT + start, pair = (vector_t){0} + prototype[i];
            for (int v = 0; v < UNROLL; v++) sum[v] += multiply_pairs(values[v], pair);
        }
        for (int v = 0; v < UNROLL; v++) sums[start + v] = sum[v];
    }
}

static void compute_log_distances(const distance_term_t *term, pairs_t *whitened, const int32_t *norms,
                                  int32_t *restrict logs)
{
    const int32_t pair_count = (term->dimension_count + 1) / 2;
    _Alignas(VECTOR_BYTES) uint32_t products[BLOCK_ROWS], nearest[BLOCK_ROWS];

    FOR_EACH_ROW(r) nearest[r] = UINT32_MAX;
    for (int32_t k = 0; k < term->prototype_count; k++) {
        const uint32_t gain = term->gains[k], base = term->prototype_norms[k] + DISTANCE_FLOOR;
        const uint32_t *prototype = term->prototypes + k * pair_count;
        sum_products((vector_t *)whitened, prototype, pair_count, (vector_t *)products);
        FOR_EACH_ROW(r) {
            const uint32_t squared = base + (uint32_t)norms[r] - 2 * products[r];
            nearest[r] = find_minimum(nearest[r], find_minimum(squared, MAX_DISTANCE) * gain);
        }
    }
    FOR_EACH_ROW(r) {
        nearest[r] = find_minimum(norms[r] < MAX_NORM ? nearest[r] >> GAIN_SHIFT : UINT32_MAX, MAX_DISTANCE);
    }
    FOR_EACH_ROW(r) { /* the exponent and the leading mantissa bits of a float are that logarithm */
        const union { float value; int32_t bits; } distance = {(float)(int32_t)nearest[r]};
        logs[r] = (distance.bits >> (23 - LOG_FRACTION_BITS)) - (127 << LOG_FRACTION_BITS);
    }
}

static int64_t clamp(int64_t value, int64_t low, int64_t high)
{
    return value < low ? low : value > high ? high : value;
}

void score_distances(const distance_term_t *term, const rows_t *rows, void *scratch, int64_t *scores)
{
    codes_t *codes = scratch;
    pairs_t *whitened = (pairs_t *)(codes + term->feature_count);

    for (ptrdiff_t start = 0; start < rows->count; start += BLOCK_ROWS, scores += BLOCK_ROWS) {
        const int count = rows->count - start < BLOCK_ROWS ? (int)(rows->count - start) : BLOCK_ROWS;
        const char *block = rows->data + start * rows->row_stride;
        double values[BLOCK_ROWS] = {0}, violations[BLOCK_ROWS] = {0};
        int32_t overshoot[BLOCK_ROWS] = {0}, norms[BLOCK_ROWS] = {0}, logs[BLOCK_ROWS] = {0};

        for (int32_t f = 0; f < term->feature_count; f++) {
            read_values(rows, block + term->columns[f] * rows->column_stride, count, values);
            encode_values(term, f, values, codes[f], overshoot, violations);
        }
        if (term->dimension_count) {
            whiten_codes(term, codes, whitened, norms);
            compute_log_distances(term, whitened, norms, logs);
        }
        for (int r = 0; r < count; r++) {
            if (violations[r] > 0) {
                scores[r] = INVALID_SCORE;
            } else if (overshoot[r]) {
                scores[r] = clamp(OUT_OF_RANGE_SCORE + (overshoot[r] >> OVERSHOOT_SHIFT), 0, MAX_VALID_SCORE);
            } else {
                const int32_t score = term->offset + LOG_DISTANCE_GAIN * logs[r];
                scores[r] = clamp(score - term->tree_gain * scores[r], 0, OUT_OF_RANGE_SCORE - 1);
            }
        }
    }
}
