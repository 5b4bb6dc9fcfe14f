/* `reference.log_sums.accumulate`. A program takes `breadth` columns. */
#include "ops/_core/cpu/kernel.h"

static void accumulate(
    int64_t program, double *shares, const uint8_t *leads, int64_t terms, int64_t columns, int64_t breadth
) {
    for (int64_t term = 0; term < terms; term++)
        for (int64_t column = program * breadth; column < MIN((program + 1) * breadth, columns); column++) {
            int64_t at = term * columns + column;
            double rest = term ? shares[at - columns] : 0;
            shares[at] = leads[at] ? (rest + 1) * shares[at] : rest + shares[at];
        }
}

ENTRY
