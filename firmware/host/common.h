/* Precedes every other header in this directory. cffi parses it, so it has no preprocessor lines. */

typedef enum { INT16, INT32, FLOAT } value_type_t;

typedef struct {
    const char *data;
    ptrdiff_t count;
    ptrdiff_t row_stride, column_stride; /* in bytes */
    value_type_t type;
} rows_t;
