"""Seeds, streams and the state of generators."""
