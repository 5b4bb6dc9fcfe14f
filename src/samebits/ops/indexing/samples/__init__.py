"""Samples of scatters, lookups and embeddings."""

from samebits.ops.indexing.samples import batches, hardware, lookups, scatters

SAMPLES = scatters.SAMPLES | lookups.SAMPLES
BATCHES = batches.BATCHES
HARDWARE = hardware.HARDWARE
