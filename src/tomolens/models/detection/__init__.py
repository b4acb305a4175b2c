"""The lesion detector: a heat map of lesion centres, a box for each cell, and a box verifier."""
