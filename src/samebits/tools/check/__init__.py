"""`samebits check`: runs a script several times, and tests each suspect by experiment. It imports no torch."""
