"""TomoQA, the no-reference image quality model, and its synthetic training data."""
