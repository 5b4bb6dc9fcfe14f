"""Samples of scatters, lookups and embeddings."""

from samebits.ops.indexing.samples import lookups, scatters

SAMPLES = scatters.SAMPLES | lookups.SAMPLES
