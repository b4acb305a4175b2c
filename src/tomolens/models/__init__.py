"""TomoQA, the fusion ensemble, CISTM, their calibration and the saved model format."""
