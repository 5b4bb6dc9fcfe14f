"""Sums, moments, products and scans whose bits depend on no other row and on no padding."""
