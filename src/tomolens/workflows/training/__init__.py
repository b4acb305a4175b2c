"""Training of a model on labelled lesions, with its cross-validation."""
