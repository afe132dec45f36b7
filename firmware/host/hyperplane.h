/* The interface of hyperplane.c for inference/native/hyperplane.py. cffi parses this file, so it has no
 * preprocessor lines. */

enum { GROUP_SIZE = 16 }; /* dense weights and a leaf's points are padded to a multiple of this */

/* The valid ranges, and the fields of InputQuantizer (quantization/hyperplane.py). */
typedef struct {
    int32_t column_count, wide;
    const int32_t *is_checked;
    const double *low, *high;
    const double *scale; /* 2^exponent */
    const int32_t *origin, *gain, *shift;
} quantizer_t;

typedef struct {
    int32_t tree_count, code_count;
    int32_t term_count; /* weights per node */
    const int32_t *roots, *heights;
    const int32_t *left; /* the right child follows it; a leaf points to itself */
    const int32_t *value;
    const int64_t *offset; /* INT64_MAX at a leaf */
    /* Dense: a weight for every code, both int16_t. Sparse: a weight for each of `columns`, and int32_t. */
    const void *weights;
    const int32_t *columns; /* NULL when dense */
} hyperplane_forest_t;

/* The fields of NearestNeighborLeaves (quantization/pairwise.py). */
typedef struct {
    int32_t column_count, distance_shift, half_spacing, min_distance;
    int64_t max_squared_distance;
    const int32_t *count, *first_group; /* per node */
    const int16_t *groups;              /* groups x columns x GROUP_SIZE */
    const uint8_t *increments;          /* per effective sample count */
} nearest_t;

typedef struct {
    ptrdiff_t count;
    ptrdiff_t row_stride; /* of the codes, in bytes */
    const char *codes;
    const int16_t *points; /* count x column_count, for nearest-neighbor leaves */
} encoded_rows_t;

/* Quantizes `count` rows into `codes`, and sets `invalid` for those that fail the range check. */
EXPORT void encode_rows(const quantizer_t *quantizer, const double *rows, ptrdiff_t count, int32_t *codes,
                        uint8_t *invalid);

/* Adds each row's leaf values to its entry in `sums`. `nearest` may be NULL. */
EXPORT void sum_hyperplane_trees(const hyperplane_forest_t *forest, const nearest_t *nearest,
                                 const encoded_rows_t *rows, int64_t *sums);
