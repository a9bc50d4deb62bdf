"""Few-shot regression on noisy signals."""
