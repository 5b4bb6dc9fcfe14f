/* Attention across hardware, with the bits of reference/portable.py. */
#include "tiles.h"

#ifdef BUILD_attend
/* Queries in a program, which packs their keys once. `portable.py` has the same number. */
#define STRETCH 256
/* Keys whose values stay in the L1 cache while a tile's rows pass by. */
#define BLOCK 128

/* Turns a row's scores for the keys from `low` to `high` into weights. Returns how many are not 0. */
static int64_t exponentiate(float *scores, Row row, int64_t low, int64_t high, float scale, float *statistics) {
    vector most = splat(-INFINITY);
    for (int64_t key = low; key < high; key += LANES) {
        vector score = AT(scores + key) * scale;
        integers visible = apply_mask(&score, row, key);
        AT(scores + key) = score = where(visible, where(score != score, splat(INFINITY), score), splat(-INFINITY));
        most = where(score > most, score, most);
    }
    float highest = -INFINITY;
    UNROLL for (int lane = 0; lane < LANES; lane++) highest = MAX(highest, most[lane]);
    if (isinf(highest)) {
        memset(scores + low, 0, (high - low) * sizeof *scores);
        statistics[0] = INFINITY, statistics[1] = highest > 0 ? NAN : 1;
        return 0;
    }
    int64_t total = 0, count = 0;
    /* Each weight in units of 2^-40, as two halves, of which a lane holds 1,024. */
    for (int64_t start = low; start < high; start += 1024 * LANES) {
        integers upper = {0}, lower = {0}, counts = {0};
        for (int64_t key = start; key < MIN(high, start + 1024 * LANES); key += LANES) {
            vector weight = AT(scores + key) = weight_of(AT(scores + key) - highest), scaled = weight * 0x1p20f;
            integers whole = CONVERT(scaled, integers);
            upper += whole, lower += CONVERT((scaled - CONVERT(whole, vector)) * 0x1p20f, integers);
            counts -= weight != 0;
        }
        for (int lane = 0; lane < LANES; lane++)
            total += ((int64_t)upper[lane] << 20) + lower[lane], count += counts[lane];
    }
    statistics[0] = highest + 0.0f, statistics[1] = (float)((double)total * 0x1p-40);
    return count;
}

/* The keys before which a row's segments end, and then INT32_MAX. */
static void find_cuts(int32_t *cuts, const float *weights, Span span, int64_t count) {
    if (SEGMENT && count == span.end - span.first)
        for (int64_t key = span.first + SEGMENT; key < span.end; key += SEGMENT) *cuts++ = key;
    else if (SEGMENT && count > SEGMENT)
        for (int64_t key = span.first, taken = 0; key < span.end; key++)
            if ((taken += weights[key] != 0) == SEGMENT) *cuts++ = key + 1, taken = 0;
    *cuts = INT32_MAX;
}

/* Takes up to AT_ONCE rows' chains through the keys from `low` to `high`. At a cut, a row's join its totals. */
static void weigh(float *sums, float *totals, int32_t **cuts, int rows, const float *weights, int64_t line,
                  const float *values, int64_t padded, int64_t low, int64_t high) {
    for (int64_t stop; low < high; low = stop) {
        stop = high;
        for (int r = 0; r < rows; r++) stop = MIN(stop, *cuts[r]);
        multiply(GO_ON, sums, padded, weights + low, line, 1, values + low * padded, padded, rows, padded, stop - low);
        for (int r = 0; r < rows; r++)
            if (*cuts[r] == stop) {
                for (int64_t at = r * padded; at < (r + 1) * padded; at += LANES)
                    AT(totals + at) += AT(sums + at), AT(sums + at) = splat(0);
                cuts[r]++;
            }
    }
}

/* The sum of the infinities and NaN in some columns of the values that a row sees. */
static vector specials_of(Row row, const value_type *value, int64_t step, int64_t columns) {
    vector sum = splat(0), unused = sum;
    for (int64_t key = row.span.first; key < row.span.end; key++)
        if (apply_mask(&unused, row, key)[0]) {
            vector x = load_some(value + key * step, columns);
            sum += where(is_finite(x), splat(0), x);
        }
    return sum;
}

/* The heads that share keys follow one another for each query, so that they fill a tile even in decoding. */
static void attend(int64_t program, const query_type *query, const key_type *key, const value_type *value,
                   const mask_type *mask, const int64_t *spans, out_type *out, float *statistics,
                   double scale, int64_t threshold, double factor, int64_t seed, int64_t call,
                   int64_t heads, int64_t key_heads, int64_t queries, int64_t keys,
                   int64_t diagonal, int64_t width, int64_t value_width,
                   int64_t mask_sample, int64_t mask_head, int64_t mask_row,
                   int64_t span_sample, int64_t span_head, int64_t span_row,
                   int64_t query_sample, int64_t query_head, int64_t query_row,
                   int64_t key_sample, int64_t key_head, int64_t key_row,
                   int64_t value_sample, int64_t value_head, int64_t value_row,
                   int64_t out_sample, int64_t out_head, int64_t out_row) {
    int64_t group = heads / key_heads, programs = (group * queries + STRETCH - 1) / STRETCH;
    int64_t sample = program / programs / key_heads, shared = program / programs % key_heads;
    int64_t start = program % programs * STRETCH, count = MIN(STRETCH, group * queries - start);
    Dropout dropout = {threshold, factor, seed, call, UP_TO(keys, 4)};
    Row rows[STRETCH];
    const query_type *query_rows[STRETCH];
    out_type *out_rows[STRETCH];
    for (int64_t at = 0; at < count; at++) {
        int64_t index = (start + at) / group, head = shared * group + (start + at) % group;
        query_rows[at] = query + sample * query_sample + head * query_head + index * query_row;
        out_rows[at] = out + sample * out_sample + head * out_head + index * out_row;
        rows[at] = ROW_OF(sample, head, index);
    }
    key += sample * key_sample + shared * key_head, value += sample * value_sample + shared * value_head;

    Span reach = reach_of(rows, count);
    int64_t length = UP_TO(reach.end - reach.first, TILE), line = length + 16; /* so that rows share no cache set */
    int64_t most_cuts = length / MAX(SEGMENT, TILE) + 1;
    int64_t padded = UP_TO(width, LANES), value_padded = UP_TO(value_width, LANES);
    /* One allocation, which starts with a tile's queries. */
    float *q = allocate(TILE * (padded + 2 * value_padded + line + most_cuts) + length * (padded + value_padded));
    float *sums = q + TILE * padded, *totals = sums + TILE * value_padded, *scores = totals + TILE * value_padded;
    float *panels = scores + TILE * line, *values = panels + length * padded;
    int32_t *all_cuts = (int32_t *)(values + length * value_padded), *cuts[TILE];
    /* From here on, a key's own number finds it. */
    scores -= reach.first, panels -= reach.first * padded, values -= reach.first * value_padded;

    pack_panels(panels + reach.first * padded, key + reach.first * key_row, key_row, reach.end - reach.first, width);
    integers specials = {0};
    for (int64_t at = reach.first; at < reach.end; at++)
        specials |= pack_finite(values + at * value_padded, value + at * value_row, value_width);
    int spoiled = any(specials);

    for (int64_t first = 0; first < count; first += TILE) {
        const Row *tile = rows + first;
        int some = MIN(TILE, count - first);
        Span own = reach_of(tile, some);
        int64_t low = own.first, high = own.end;
        memset(q, 0, TILE * (padded + 2 * value_padded) * sizeof *q);
        for (int r = 0; r < some; r++)
            for (int64_t at = 0; at < width; at += LANES)
                AT(q + r * padded + at) = load_some(query_rows[first + r] + at, width - at);
        multiply_panels(scores + low, line, q, some, panels + low * padded, high - low, width);
        for (int r = 0; r < some; r++) {
            float *weights = scores + r * line;
            int64_t counted = exponentiate(weights, tile[r], low, high, scale, statistics + 2 * tile[r].number);
            find_cuts(cuts[r] = all_cuts + r * most_cuts, weights, tile[r].span, counted);
            for (int64_t at = low; threshold && at < high; at += BLOCK) {
                integers stays[BLOCK / LANES];
                find_kept(stays, dropout, tile[r], at, MIN(high, at + BLOCK));
                for (int64_t i = 0; i < MIN(BLOCK, high - at); i += LANES)
                    AT(weights + at + i) = where(stays[i / LANES], AT(weights + at + i), splat(0));
            }
        }
        for (int64_t at = low; at < high; at += BLOCK)
            for (int r = 0; r < some; r += AT_ONCE)
                weigh(sums + r * value_padded, totals + r * value_padded, cuts + r, MIN(AT_ONCE, some - r),
                      scores + r * line, line, values, value_padded, at, MIN(high, at + BLOCK));
        for (int r = 0; r < some; r++)
            for (int64_t at = 0; at < value_width; at += LANES) {
                vector sum = AT(totals + r * value_padded + at) + AT(sums + r * value_padded + at);
                vector special = spoiled ? specials_of(tile[r], value + at, value_row, value_width - at) : splat(0);
                vector result = sum / statistics[2 * tile[r].number + 1] * dropout.factor + special;
                store_some(out_rows[first + r] + at, result, value_width - at);
            }
    }
    free(q);
}
#endif

#ifdef BUILD_gradients
/* This many keys meet a `stretch` of at most as many queries. Each is a segment, if there are any. */
#define BLOCK 128
#define LINE (BLOCK + 16)
#define JOINING (SEGMENT ? ADD : GO_ON)
_Static_assert(SEGMENT == 0 || SEGMENT == BLOCK, "A block is a segment.");

/* Adding 0 drops the sign of a zero. */
static void store_rows(query_type *to, int64_t step, const float *from, int64_t rows, int64_t width, float factor) {
    for (int64_t row = 0; row < rows; row++, to += step, from += UP_TO(width, LANES))
        for (int64_t at = 0; at < width; at += LANES) store_some(to + at, AT(from + at) * factor + 0.0f, width - at);
}

/* Turns a row's scores into its probabilities, and their gradients into the scores'. */
static void go_back(float *scores, float *slopes, Row row, int64_t low, int64_t high, float scale, float highest,
                    float inverse, float mean, Dropout dropout) {
    integers stays[BLOCK / LANES];
    if (dropout.threshold) find_kept(stays, dropout, row, low, high);
    for (int64_t key = low; key < high; key += LANES) {
        vector score = AT(scores + key) * scale, slope = AT(slopes + key);
        integers visible = apply_mask(&score, row, key);
        vector share = weight_of(where(visible, score - highest, splat(-INFINITY))) * inverse, used = share;
        if (dropout.threshold) {
            used = where(stays[(key - low) / LANES], used * dropout.factor, splat(0));
            slope = where(stays[(key - low) / LANES], slope * dropout.factor, splat(0));
        }
        AT(scores + key) = where(visible, used, splat(0));
        AT(slopes + key) = where(visible, share * (slope - mean), splat(0));
    }
}

/* A program has one head of keys and its heads of queries. With several `parts`, that many programs divide the blocks
 * of queries between them, and as many others the blocks of keys. */
static void gradients(int64_t program, const query_type *query, const key_type *key, const value_type *value,
                      const mask_type *mask, const int64_t *spans, const out_type *out, const float *statistics,
                      const grad_type *grad, query_type *to_query, key_type *to_key, value_type *to_value,
                      float *to_scores, double scale, int64_t threshold, double factor, int64_t seed, int64_t call,
                      int64_t heads, int64_t key_heads, int64_t queries, int64_t keys,
                      int64_t diagonal, int64_t width, int64_t value_width,
                      int64_t mask_sample, int64_t mask_head, int64_t mask_row,
                      int64_t span_sample, int64_t span_head, int64_t span_row,
                      int64_t query_sample, int64_t query_head, int64_t query_row,
                      int64_t key_sample, int64_t key_head, int64_t key_row,
                      int64_t value_sample, int64_t value_head, int64_t value_row,
                      int64_t out_sample, int64_t out_head, int64_t out_row,
                      int64_t grad_sample, int64_t grad_head, int64_t grad_row,
                      int64_t to_query_sample, int64_t to_query_head, int64_t to_query_row,
                      int64_t to_key_sample, int64_t to_key_head, int64_t to_key_row,
                      int64_t to_value_sample, int64_t to_value_head, int64_t to_value_row,
                      int64_t parts, int64_t stretch) {
    int64_t programs = parts == 1 ? 1 : 2 * parts, part = program % programs % parts, group = heads / key_heads;
    int64_t sample = program / programs / key_heads, shared = program / programs % key_heads;
    Dropout dropout = {threshold, factor, seed, call, UP_TO(keys, 4)};
    int for_queries = program % programs < parts, for_keys = parts == 1 || !for_queries;
    int64_t length = UP_TO(keys, TILE), padded = UP_TO(width, LANES), value_padded = UP_TO(value_width, LANES);
    float *q = allocate(2 * BLOCK * (padded + value_padded + LINE) + length * (3 * padded + 2 * value_padded));
    float *dq = q + BLOCK * padded, *g = dq + BLOCK * padded, *o = g + BLOCK * value_padded;
    float *scores = o + BLOCK * value_padded, *slopes = scores + BLOCK * LINE, *k = slopes + BLOCK * LINE;
    float *key_panels = k + length * padded, *value_panels = key_panels + length * padded;
    float *dk = value_panels + length * value_padded, *dv = dk + length * padded;

    key += sample * key_sample + shared * key_head;
    pack_panels(key_panels, key, key_row, keys, width);
    pack_panels(value_panels, value + sample * value_sample + shared * value_head, value_row, keys, value_width);
    for (int64_t at = 0; for_queries && at < keys; at++) pack_finite(k + at * padded, key + at * key_row, width);
    if (for_keys) memset(dk, 0, length * (padded + value_padded) * sizeof *dk);

    for (int64_t turn = 0, blocks = (queries + stretch - 1) / stretch; turn < group * blocks; turn++) {
        if (!for_keys && turn % parts != part) continue;
        int64_t head = shared * group + turn / blocks, start = turn % blocks * stretch;
        int64_t count = MIN(stretch, queries - start);
        Row rows[BLOCK];
        float inverses[BLOCK], means[BLOCK] = {0};
        memset(q, 0, 2 * BLOCK * (padded + value_padded) * sizeof *q);
        for (int64_t r = 0, index = start; r < count; r++, index++) {
            rows[r] = ROW_OF(sample, head, index);
            pack_finite(q + r * padded, query + sample * query_sample + head * query_head + index * query_row, width);
            const grad_type *upstream = grad + sample * grad_sample + head * grad_head + index * grad_row;
            int spoiled = any(pack_finite(g + r * value_padded, upstream, value_width));
            inverses[r] = spoiled ? NAN : 1 / statistics[2 * rows[r].number + 1];
            const out_type *result = out + sample * out_sample + head * out_head + index * out_row;
            for (int64_t at = 0; at < value_width; at += LANES)
                AT(o + r * value_padded + at) = load_some(result + at, value_width - at);
        }
        /* Several chains at a time, since each step waits for the one before. */
        for (int64_t first = 0; first < count; first += 8)
            for (int64_t at = 0; at < value_width; at++)
                UNROLL for (int64_t r = first; r < first + 8; r++)
                    means[r] = multiply_add_one(g[r * value_padded + at], o[r * value_padded + at], means[r]);

        Span reach = reach_of(rows, count);
        for (int64_t base = reach.first / BLOCK * BLOCK; base < reach.end; base += BLOCK) {
            if (!for_queries && base / BLOCK % parts != part) continue;
            /* For each tile of queries, the keys of this block that it may see. */
            int64_t lows[BLOCK / TILE], highs[BLOCK / TILE];
            for (int64_t first = 0; first < count; first += TILE) {
                int64_t some = MIN(TILE, count - first);
                Span own = reach_of(rows + first, some);
                int64_t low = lows[first / TILE] = MAX(own.first, base);
                int64_t high = highs[first / TILE] = MIN(own.end, base + BLOCK);
                if (low >= high) continue;
                float *p = scores + first * LINE - base, *ds = slopes + first * LINE - base;
                multiply_panels(p + low, LINE, q + first * padded, some, key_panels + low * padded, high - low, width);
                multiply_panels(ds + low, LINE, g + first * value_padded, some, value_panels + low * value_padded,
                                high - low, value_width);
                for (int64_t r = 0; r < some; r++) {
                    Row row = rows[first + r];
                    go_back(p + r * LINE, ds + r * LINE, row, low, UP_TO(high, TILE), scale, statistics[2 * row.number],
                            inverses[first + r], means[first + r], dropout);
                    for (int64_t at = low; HAS_to_scores && for_queries && at < high; at += LANES)
                        store_some(to_scores + row.number * keys + at, AT(ds + r * LINE + at) + 0.0f, high - at);
                }
                if (for_queries)
                    multiply(JOINING, dq + first * padded, padded, ds + low, LINE, 1, k + low * padded, padded, some,
                             width, high - low);
            }
            for (int64_t at = base; for_keys && at < MIN(reach.end, base + BLOCK); at += TILE) {
                /* The queries from the first tile that sees this panel to the last. Tiles between that don't, add 0. */
                int64_t from = 0, to = 0;
                for (int64_t first = 0; first < count; first += TILE) {
                    if (at < lows[first / TILE] || at >= highs[first / TILE]) continue;
                    if (to == 0) from = to = first;
                    for (; to < first; to++) {
                        memset(scores + to * LINE + at - base, 0, TILE * sizeof *scores);
                        memset(slopes + to * LINE + at - base, 0, TILE * sizeof *slopes);
                    }
                    to = MIN(count, first + TILE);
                }
                int64_t corner = from * LINE + at - base, some = MIN(TILE, keys - at);
                multiply(JOINING, dv + at * value_padded, value_padded, scores + corner, 1, LINE,
                         g + from * value_padded, value_padded, some, value_width, to - from);
                multiply(JOINING, dk + at * padded, padded, slopes + corner, 1, LINE, q + from * padded, padded, some,
                         width, to - from);
            }
        }
        if (for_queries)
            store_rows(to_query + sample * to_query_sample + head * to_query_head + start * to_query_row, to_query_row,
                       dq, count, width, scale);
    }
    for (int64_t base = part * BLOCK; for_keys && base < keys; base += parts * BLOCK) {
        store_rows(to_key + sample * to_key_sample + shared * to_key_head + base * to_key_row, to_key_row,
                   dk + base * padded, MIN(BLOCK, keys - base), width, scale);
        store_rows(to_value + sample * to_value_sample + shared * to_value_head + base * to_value_row, to_value_row,
                   dv + base * value_padded, MIN(BLOCK, keys - base), value_width, 1);
    }
    free(q);
}
#endif

ENTRY
