/* The interface of axis.c for inference/native/axis.py. cffi parses this file, so it has no preprocessor
 * lines. */

enum { BLOCK_ROWS = 256 };           /* rows scored together */
enum { LEAF_COUNT = 256 };           /* a lower node index is a leaf: its own value and its own children */
enum { THRESHOLDS_PER_LANE = 255 };  /* so that a rank fits one byte */
enum { MAX_BOTTOM_UP_SPLITS = 512 }; /* in a larger tree, traversal is faster than bottom-up evaluation */

typedef struct { int32_t root, split_count, height; } tree_t; /* splits follow the root, parents first */
typedef struct { int32_t low, high, threshold_count; } column_t; /* low and high bound the valid sort keys */
typedef struct { int32_t lane, limit, child[2]; } node_t; /* child[1] when the lane's rank exceeds limit */

typedef struct {
    int32_t tree_count, column_count;
    const tree_t *trees;
    const column_t *columns;
    const node_t *nodes;
    const int32_t *thresholds; /* sort keys, column by column, ascending */
} axis_forest_t;

/* Writes each row's sum of leaf values to `sums`, or -1 if the row fails the range check.
 * `scratch` is 64-byte aligned, with BLOCK_ROWS bytes for each leaf, bottom-up split and lane.
 * `tree_values`, unless NULL, receives the individual leaf values: trees x rows. */
EXPORT void sum_axis_trees(const axis_forest_t *forest, const rows_t *rows, void *scratch, int32_t *sums,
                           uint8_t *tree_values);
