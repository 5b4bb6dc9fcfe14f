/* A panel holds a few terms of POSITIONS windows, one term in each line. It is all that exists of the im2col matrix. */
#pragma once

enum {
    VECTORS = POSITIONS / LANES,
    /* The totals that stay in registers: those of HEIGHT output channels, by BREADTH vectors of positions. */
    HEIGHT = 6, BREADTH = REGISTERS / 8,
    MOST_RUNS = 4,
};

typedef vector Line[VECTORS];

typedef struct {
    int64_t count, extent, per_channel, starts[POSITIONS];
    /* Whether the current tap meets the input, and not the padding. */
    integers inside[VECTORS];
    /* A run is the lanes whose inputs lie at `origin + gap * lane`. Vectors with too many have none. */
    int64_t gap, runs[VECTORS], origins[VECTORS][MOST_RUNS];
    integers lanes[VECTORS][MOST_RUNS];
} Windows;

static void find_runs(Windows *w, int64_t gap) {
    w->gap = gap;
    for (int v = 0; v * LANES < w->count && (gap == 1 || gap == 2); v++) {
        int runs = 0;
        for (int i = 0; i < MIN(LANES, w->count - v * LANES) && runs <= MOST_RUNS; i++) {
            int64_t origin = w->starts[v * LANES + i] - gap * i;
            if ((!runs || origin != w->origins[v][runs - 1]) && runs++ == MOST_RUNS) break;
            w->origins[v][runs - 1] = origin, w->lanes[v][runs - 1][i] = -1;
        }
        w->runs[v] = runs <= MOST_RUNS ? runs : 0;
    }
}

/* The lanes of `a` and then `b` that an expression of the lane `i` picks. */
#ifdef __clang__
#define SHUFFLE(a, b, lane) EACH_LANE((lane) < LANES ? (a)[(lane) % LANES] : (b)[(lane) % LANES])
#else
#define SHUFFLE(a, b, lane) ({ integers i = lane_numbers(); __builtin_shuffle(a, b, lane); })
#endif

INLINE void transpose(vector *square) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vector mixed[LANES];
        UNROLL for (int j = 0; j < LANES / 2; j++) {
            mixed[2 * j] = SHUFFLE(square[j], square[j + LANES / 2], i / 2 + i % 2 * LANES);
            mixed[2 * j + 1] = SHUFFLE(square[j], square[j + LANES / 2], i / 2 + i % 2 * LANES + LANES / 2);
        }
        UNROLL for (int j = 0; j < LANES; j++) square[j] = mixed[j];
    }
}

static void gather_lanes(Line *panel, const x_type *x, const Windows *w, int v, int64_t at, int64_t channels) {
    for (int i = 0; i < LANES; i++) {
        const x_type *from = x + w->starts[v * LANES + i] + at;
        if (w->inside[v][i])
            for (int64_t c = 0; c < channels; c++) panel[c][v][i] = load_one(from + c * w->per_channel);
        else
            for (int64_t c = 0; c < channels; c++) panel[c][v][i] = 0;
    }
}

INLINE void gather_runs(
    Line *panel, const x_type *x, const Windows *w, int v, int64_t at, int64_t channels, int64_t runs, int gap
) {
    integers inside = w->inside[v];
    int64_t low = w->origins[v][0], high = low, step = w->per_channel;
    for (int run = 1; run < runs; run++) low = MIN(low, w->origins[v][run]), high = MAX(high, w->origins[v][run]);
    high = w->extent - gap * LANES - high;
    for (int64_t c = 0; c < channels; c++, at += step) {
        /* Whole vectors are loaded, which near the tensor's ends would leave it. */
        if (at + low < 0 || at > high) {
            gather_lanes(panel + c, x, w, v, at, 1);
            continue;
        }
        /* For the next program. The CPU can't follow this many streams itself. */
        __builtin_prefetch(x + low + at + gap * POSITIONS, 0, 2);
        integers found = {0};
        for (int run = 0; run < runs; run++) {
            const x_type *from = x + w->origins[v][run] + at;
            vector inputs = load(from), more = gap == 1 ? inputs : load(from + LANES);
            found |= (integers)(gap == 1 ? inputs : SHUFFLE(inputs, more, 2 * i)) & w->lanes[v][run];
        }
        panel[c][v] = (vector)(found & inside);
    }
}

/* Fills a line for each of some channels, from the inputs that lie `at` beyond each window's start. */
static void gather(Line *panel, const x_type *x, const Windows *w, int64_t at, int64_t channels) {
    static const x_type zeros[DEPTH];
    for (int v = 0; v * LANES < w->count; v++) {
        int64_t c = 0;
        if (w->runs[v] == 1 && w->gap == 1) gather_runs(panel, x, w, v, at, c = channels, 1, 1);
        else if (w->runs[v]) gather_runs(panel, x, w, v, at, c = channels, w->runs[v], w->gap);
        for (; w->per_channel == 1 && c + LANES <= channels; c += LANES) {
            vector square[LANES];
            UNROLL for (int i = 0; i < LANES; i++)
                square[i] = load((w->inside[v][i] ? x + w->starts[v * LANES + i] + at : zeros) + c);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) panel[c + i][v] = square[i];
        }
        for (; c < channels; c += 8) gather_lanes(panel + c, x, w, v, at + c * w->per_channel, MIN(channels - c, 8));
    }
}
