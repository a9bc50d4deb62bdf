"""Trains the original and the branch for a few steps, and compares what they did."""
