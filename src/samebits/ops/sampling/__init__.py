"""Ops that sample an image at computed places."""
