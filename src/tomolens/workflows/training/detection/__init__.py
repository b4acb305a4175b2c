"""Training of a lesion detector, which is added to an existing classifier."""
