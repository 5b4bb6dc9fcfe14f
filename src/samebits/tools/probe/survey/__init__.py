"""Holds the catalog against this machine: `samebits catalog --measure` and `samebits probe`."""
