"""Process-wide flags, and every use of a private torch API."""
