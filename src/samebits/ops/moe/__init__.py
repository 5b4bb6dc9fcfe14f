"""The steps of a mixture of experts."""
