"""The stored form of a recorded run. It needs no torch. docs/formats.md describes it."""
