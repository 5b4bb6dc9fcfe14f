"""What is known of the ops that vary, as data. It needs no torch."""
