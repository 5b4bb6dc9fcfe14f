"""A package for each command. Those with an underscore serve several."""
