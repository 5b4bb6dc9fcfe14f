"""Takes any value apart, copies it, and compares it by its bytes."""
