/* Scores trees with axis-aligned splits, one block of rows at a time.
 *
 * Each value is first ranked among its column's thresholds, so that the trees compare bytes: a lane holds
 * the block's ranks among THRESHOLDS_PER_LANE of them. Loops over a block have a fixed length and no
 * branch, so the compiler vectorizes them for the instruction set that its flags allow.
 */
enum { MAX_LINEAR_THRESHOLDS = 3 * VECTOR_BYTES }; /* above this, binary search is faster */

typedef int32_t vector_t __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef int8_t lane_t[BLOCK_ROWS]; /* rank - 128, because SSE2 and AVX2 compare only signed bytes */
typedef uint8_t values_t[BLOCK_ROWS];

static void read_keys(const rows_t *rows, const char *data, int count, int32_t *restrict keys)
{
    const ptrdiff_t stride = rows->row_stride;

    if (rows->type == INT16) {
        for (int r = 0; r < count; r++) keys[r] = *(const int16_t *)(data + r * stride);
    } else {
        for (int r = 0; r < count; r++) keys[r] = *(const int32_t *)(data + r * stride);
    }
    if (rows->type == FLOAT) {
        FOR_EACH_ROW(r) keys[r] = keys[r] < 0 ? -(keys[r] & INT32_MAX) : keys[r];
    }
}

/* A key's rank is the number of ascending thresholds that are less than or equal to it. */
static void rank_by_linear_scan(const vector_t *keys, const int32_t *thresholds, int32_t count,
                                vector_t *ranks)
{
    enum { UNROLL = 4 }; /* vectors that stay in registers */

    for (size_t start = 0; start < BLOCK_ROWS * sizeof(int32_t) / VECTOR_BYTES; start += UNROLL) {
        vector_t below[UNROLL] = {{0}};
        for (int32_t i = 0; i < count; i++) {
            for (int v = 0; v < UNROLL; v++) below[v] -= keys[start + v] < thresholds[i];
        }
        for (int v = 0; v < UNROLL; v++) ranks[start + v] = count - below[v];
    }
}

static void rank_by_binary_search(const int32_t *restrict keys, const int32_t *restrict thresholds,
                                  int32_t count, int32_t *restrict ranks)
{
    FOR_EACH_ROW(r) ranks[r] = 0;
    for (int32_t remaining = count + 1; remaining > 1; remaining -= remaining / 2) {
        const int32_t half = remaining / 2, *middle = thresholds + half - 1;
        FOR_EACH_ROW(r) {
            /* All ones or zero. Clang would turn a comparison into a branch, and mispredict half. */
            int32_t below = (int32_t)(((int64_t)keys[r] - middle[ranks[r]]) >> 32);
            ranks[r] += half & ~below;
        }
    }
}

static void fill_lane(const int32_t *restrict ranks, int32_t first, int8_t *restrict lane)
{
    FOR_EACH_ROW(r) {
        int32_t rank = ranks[r] < first ? 0 : ranks[r] - first;
        lane[r] = (int8_t)((rank > THRESHOLDS_PER_LANE ? THRESHOLDS_PER_LANE : rank) - 128);
    }
}

/* Also sets every bit of `invalid` for the rows that fail the range check. */
static void fill_lanes(const axis_forest_t *forest, const rows_t *rows, ptrdiff_t start, int count,
                       lane_t *lanes, int32_t *restrict invalid)
{
    _Alignas(VECTOR_BYTES) int32_t keys[BLOCK_ROWS] = {0}, ranks[BLOCK_ROWS];
    const int32_t *thresholds = forest->thresholds;

    for (int32_t c = 0; c < forest->column_count; c++) {
        const column_t column = forest->columns[c];
        read_keys(rows, rows->data + start * rows->row_stride + c * rows->column_stride, count, keys);
        FOR_EACH_ROW(r) invalid[r] |= -((keys[r] < column.low) | (keys[r] > column.high));
        if (column.threshold_count <= MAX_LINEAR_THRESHOLDS) {
            rank_by_linear_scan((vector_t *)keys, thresholds, column.threshold_count, (vector_t *)ranks);
        } else {
            rank_by_binary_search(keys, thresholds, column.threshold_count, ranks);
        }
        for (int32_t first = 0; first < column.threshold_count; first += THRESHOLDS_PER_LANE) {
            fill_lane(ranks, first, *lanes++);
        }
        thresholds += column.threshold_count;
    }
}

static void select_values(const int8_t *restrict lane, int8_t limit, const uint8_t *restrict left,
                          const uint8_t *restrict right, uint8_t *restrict selected)
{
    FOR_EACH_ROW(r) {
        uint8_t if_left = left[r], if_right = right[r];
        selected[r] = lane[r] > limit ? if_right : if_left;
    }
}

static int32_t get_buffer_index(tree_t tree, int32_t node)
{
    return node < LEAF_COUNT ? node : node - tree.root + LEAF_COUNT;
}

/* Computes every subtree's value for every row. That takes about eight times the comparisons of a
 * traversal, but one instruction compares up to 64 rows. */
static const uint8_t *evaluate_bottom_up(tree_t tree, const node_t *nodes, lane_t *lanes, values_t *values)
{
    for (int32_t i = tree.split_count; i--;) {
        const node_t split = nodes[tree.root + i];
        select_values(lanes[split.lane], (int8_t)split.limit, values[get_buffer_index(tree, split.child[0])],
                      values[get_buffer_index(tree, split.child[1])], values[LEAF_COUNT + i]);
    }
    return values[get_buffer_index(tree, tree.root)];
}

/* Advances all rows one level at a time, so that the CPU overlaps their loads. */
static const uint8_t *traverse_tree(tree_t tree, const node_t *nodes, lane_t *lanes, uint8_t *restrict leaves)
{
    int32_t node_index[BLOCK_ROWS];

    FOR_EACH_ROW(r) node_index[r] = tree.root;
    for (int32_t level = 0; level < tree.height; level++) {
        FOR_EACH_ROW(r) {
            const node_t *node = &nodes[node_index[r]];
            node_index[r] = node->child[lanes[node->lane][r] > node->limit];
        }
    }
    FOR_EACH_ROW(r) leaves[r] = (uint8_t)node_index[r];
    return leaves;
}

void sum_axis_trees(const axis_forest_t *forest, const rows_t *rows, void *scratch, int32_t *sums,
                    uint8_t *tree_values)
{
    values_t *values = scratch;
    lane_t *lanes = (lane_t *)(values + LEAF_COUNT + MAX_BOTTOM_UP_SPLITS);

    for (int leaf = 0; leaf < LEAF_COUNT; leaf++) FOR_EACH_ROW(r) values[leaf][r] = (uint8_t)leaf;
    for (ptrdiff_t start = 0; start < rows->count; start += BLOCK_ROWS) {
        const int count = rows->count - start < BLOCK_ROWS ? (int)(rows->count - start) : BLOCK_ROWS;
        int32_t sum[BLOCK_ROWS] = {0}, invalid[BLOCK_ROWS] = {0};

        fill_lanes(forest, rows, start, count, lanes, invalid);
        for (int32_t t = 0; t < forest->tree_count; t++) {
            const tree_t tree = forest->trees[t];
            const uint8_t *leaves = tree.split_count <= MAX_BOTTOM_UP_SPLITS
                                        ? evaluate_bottom_up(tree, forest->nodes, lanes, values)
                                        : traverse_tree(tree, forest->nodes, lanes, values[LEAF_COUNT]);
            FOR_EACH_ROW(r) sum[r] += leaves[r];
            if (tree_values) {
                for (int r = 0; r < count; r++) tree_values[t * rows->count + start + r] = leaves[r];
            }
        }
        for (int r = 0; r < count; r++) sums[start + r] = sum[r] | invalid[r];
    }
}
