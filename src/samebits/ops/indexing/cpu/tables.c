/* A table's gradient, with the bits of `reference/tables.py`. */
#include "ops/_core/cpu/kernel.h"

#ifdef BUILD_add_rows
enum { VECTORS = 4 };
#define EACH_VECTOR UNROLL for (int v = 0; v < VECTORS; v++)

/* For `step` rows of the table. Row r adds `rows[lines[t]] * factors[t]` from t = offsets[r] to the next offset. */
static void add_rows(
    int64_t program, out_type *out, const rows_type *rows, const offsets_type *offsets, const lines_type *lines,
    const factors_type *factors, int64_t size, int64_t step, int64_t width, int64_t mean
) {
    for (int64_t r = program * step; r < MIN(program * step + step, size); r++) {
        int64_t first = offsets[r], end = offsets[r + 1];
        if (first == end) memset(out + r * width, 0, width * sizeof *out);
        for (int64_t w = 0; w < width && first < end; w += VECTORS * LANES) {
            vector totals[VECTORS] = {0};
            for (int64_t start = first; start < end; start += CHUNK) {
                vector chunk[VECTORS] = {0};
                for (int64_t t = start; t < MIN(start + CHUNK, end); t++) EACH_VECTOR {
                    vector x = load_some(rows + lines[t] * width + w + v * LANES, width - w - v * LANES);
                    chunk[v] += HAS_factors ? x * load_one(factors + t) : x;
                }
                EACH_VECTOR totals[v] += chunk[v];
            }
            EACH_VECTOR {
                vector total = mean ? totals[v] / (real)(end - first) : totals[v];
                store_some(out + r * width + w + v * LANES, total, width - w - v * LANES);
            }
        }
    }
}
#endif

ENTRY
