/* Scores trees with hyperplane splits. A block of rows descends each tree one level at a time, so that
 * the tree stays in the cache and the CPU overlaps the rows' loads. */
enum { BLOCK_ROWS = 256 };

#define CLAMP(x, low, high) ((x) > (high) ? (high) : (x) > (low) ? (x) : (low)) /* NaN gives low */

/* Returns whether the row fails the range check. */
static int encode_row(quantizer_t quantizer, const double *restrict values, int32_t *restrict codes)
{
    int invalid = 0;

    for (int32_t c = 0; c < quantizer.column_count; c++) {
        const int out_of_range = !(values[c] >= quantizer.low[c]) | (values[c] > quantizer.high[c]);
        invalid |= quantizer.is_checked[c] & out_of_range;
        codes[c] = (int32_t)CLAMP(values[c] * quantizer.scale[c], -INT32_MAX, INT32_MAX);
    }
    for (int32_t c = 0; !quantizer.wide && c < quantizer.column_count; c++) {
        const int32_t origin = quantizer.origin[c];
        const uint32_t offset = codes[c] > origin ? (uint32_t)codes[c] - (uint32_t)origin : 0;
        const uint32_t scaled =
            (offset < 65535 ? offset : 65535) * (uint32_t)quantizer.gain[c] >> quantizer.shift[c];
        codes[c] = (int32_t)(scaled < 65535 ? scaled : 65535) - 32768;
    }
    return invalid;
}

void encode_rows(const quantizer_t *quantizer, const double *rows, ptrdiff_t count, int32_t *codes,
                 uint8_t *invalid)
{
    for (ptrdiff_t r = 0; r < count; r++) {
        const ptrdiff_t start = r * quantizer->column_count;
        invalid[r] = (uint8_t)encode_row(*quantizer, rows + start, codes + start);
    }
}

#define INLINE static inline __attribute__((always_inline))

INLINE void descend_dense(hyperplane_forest_t forest, const int16_t *codes, int count,
                          int32_t *restrict nodes, ptrdiff_t term_count)
{
    for (int r = 0; r < count; r++, codes += term_count) {
        const int16_t *weights = (const int16_t *)forest.weights + nodes[r] * term_count;
        int32_t sum = 0;
#pragma GCC unroll 1 /* unrolled, it would not be vectorized as a dot product */
        for (ptrdiff_t i = 0; i < term_count; i++) sum += weights[i] * codes[i];
        nodes[r] = forest.left[nodes[r]] + (sum >= forest.offset[nodes[r]]);
    }
}

INLINE void descend_sparse(hyperplane_forest_t forest, const int32_t *codes, int count,
                           int32_t *restrict nodes, ptrdiff_t term_count)
{
    for (int r = 0; r < count; r++, codes += forest.code_count) {
        const int32_t *weights = (const int32_t *)forest.weights + nodes[r] * term_count;
        const int32_t *columns = forest.columns + nodes[r] * term_count;
        int64_t sum = 0;
        for (ptrdiff_t i = 0; i < term_count; i++) sum += (int64_t)weights[i] * codes[columns[i]];
        __asm__("" : "+r"(sum)); /* keeps the loop over rows scalar: gather instructions are slower */
        nodes[r] = forest.left[nodes[r]] + (sum >= forest.offset[nodes[r]]);
    }
}

/* Advances each row by one level. Small term counts are specialized, so that the loop length is constant. */
static void descend_level(hyperplane_forest_t forest, const void *codes, int count, int32_t *restrict nodes)
{
    const int32_t term_count = forest.term_count;

    if (!forest.columns) {
        if (term_count == GROUP_SIZE) descend_dense(forest, codes, count, nodes, GROUP_SIZE);
        else if (term_count == 2 * GROUP_SIZE) descend_dense(forest, codes, count, nodes, 2 * GROUP_SIZE);
        else descend_dense(forest, codes, count, nodes, term_count & -GROUP_SIZE);
    } else {
        if (term_count == 1) descend_sparse(forest, codes, count, nodes, 1);
        else if (term_count == 2) descend_sparse(forest, codes, count, nodes, 2);
        else if (term_count == 3) descend_sparse(forest, codes, count, nodes, 3);
        else descend_sparse(forest, codes, count, nodes, term_count);
    }
}

static int64_t find_min_squared_distance(const nearest_t *nearest, int32_t leaf, const int16_t *point)
{
    const ptrdiff_t group = nearest->first_group[leaf];
    const int16_t *samples = nearest->groups + group * nearest->column_count * GROUP_SIZE;
    int64_t minimum = nearest->max_squared_distance;

    for (int32_t first = 0; first < nearest->count[leaf]; first += GROUP_SIZE) {
        int64_t squared[GROUP_SIZE] = {0};
        for (int32_t column = 0; column < nearest->column_count; column++, samples += GROUP_SIZE) {
#pragma GCC unroll 1
            for (int i = 0; i < GROUP_SIZE; i++) {
                const int32_t difference = point[column] - samples[i];
                squared[i] += difference * difference;
            }
        }
#pragma GCC unroll 1
        for (int i = 0; i < GROUP_SIZE; i++) minimum = squared[i] < minimum ? squared[i] : minimum;
    }
    return minimum;
}

static int32_t compute_increment(const nearest_t *nearest, int32_t leaf, const int16_t *point)
{
    const int64_t squared = find_min_squared_distance(nearest, leaf, point) << 2 * nearest->distance_shift;
    const int64_t distance = (int64_t)__builtin_sqrt((double)squared);

    return nearest->increments[(int64_t)nearest->count[leaf] * nearest->half_spacing /
                               (distance > nearest->min_distance ? distance : nearest->min_distance)];
}

void sum_hyperplane_trees(const hyperplane_forest_t *forest, const nearest_t *nearest,
                          const encoded_rows_t *rows, int64_t *sums)
{
    int32_t nodes[BLOCK_ROWS];

    for (ptrdiff_t start = 0; start < rows->count; start += BLOCK_ROWS) {
        const int count = rows->count - start < BLOCK_ROWS ? (int)(rows->count - start) : BLOCK_ROWS;
        for (int32_t tree = 0; tree < forest->tree_count; tree++) {
            for (int r = 0; r < count; r++) nodes[r] = forest->roots[tree];
            for (int32_t level = 0; level < forest->heights[tree]; level++) {
                descend_level(*forest, rows->codes + start * rows->row_stride, count, nodes);
            }
            for (int r = 0; r < count; r++) sums[start + r] += forest->value[nodes[r]];
            for (int r = 0; nearest && r < count; r++) {
                const int16_t *point = rows->points + (start + r) * nearest->column_count;
                sums[start + r] += compute_increment(nearest, nodes[r], point);
            }
        }
    }
}
