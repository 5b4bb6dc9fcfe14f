"""Samples of scatters, lookups and embeddings."""

from samebits.ops.indexing.samples import batches, lookups, scatters

SAMPLES = scatters.SAMPLES | lookups.SAMPLES
BATCHES = batches.BATCHES
