/* The interface of distance.c for inference/native/distance.py. cffi parses this file, so it has no
 * preprocessor lines. */

enum { BLOCK_ROWS = 64 }; /* rows scored together */

/* The fields of FeatureCoding and DistanceTerm (distance/), for the features that the model checks. */
typedef struct {
    int32_t feature_count, dimension_count, terms_per_dimension, prototype_count;
    const int32_t *columns;              /* each feature's index in a row */
    const double *min_value, *max_value; /* the valid range, within which no code overflows */
    const double *scale;                 /* 2^exponent */
    const int32_t *center, *low, *high;
    const int32_t *term_features, *term_weights;
    const uint32_t *prototypes; /* two 16-bit coordinates each, the first in the lower half */
    const uint32_t *prototype_norms, *gains;
    int32_t offset, tree_gain;
} distance_term_t;

/* Replaces each row's leaf sum in `scores` with its raw score.
 * `scratch` is 64-byte aligned, with 4 * BLOCK_ROWS bytes for each feature and each dimension. */
EXPORT void score_distances(const distance_term_t *term, const rows_t *rows, void *scratch, int64_t *scores);
