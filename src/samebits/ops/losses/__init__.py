"""Cross-entropy, spatial NLL and CTC."""
