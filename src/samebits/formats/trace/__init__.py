"""The stored form of a recorded run. It needs no torch. docs/reference/formats.md describes it."""
