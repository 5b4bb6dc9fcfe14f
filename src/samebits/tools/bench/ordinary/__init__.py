"""The `ordinary` area: programs of the kinds that people run, on inputs whose sizes keep changing."""
