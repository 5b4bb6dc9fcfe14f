/* `reference.running.update`, in one program. */
#include "ops/_core/cpu/kernel.h"

static void update(
    int64_t program, running_mean_type *running_mean, running_var_type *running_var,
    const mean_type *mean, const variance_type *variance, int64_t channels, int64_t count, double momentum
) {
    real kept = 1 - momentum, taken = momentum, unbias = (real)count / (real)(count - 1);
    for (int64_t at = 0; at < channels; at += LANES) {
        int64_t left = channels - at;
        vector centre = load_some(mean + at, left), spread = load_some(variance + at, left) * unbias;
        store_some(running_mean + at, load_some(running_mean + at, left) * kept + centre * taken, left);
        store_some(running_var + at, load_some(running_var + at, left) * kept + spread * taken, left);
    }
}

ENTRY
