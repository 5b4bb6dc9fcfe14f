"""Counts, histograms, medians and scans."""
