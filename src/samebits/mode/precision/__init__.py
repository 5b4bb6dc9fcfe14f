"""`samebits.precision`: which products may round to TF32."""
