"""Metrics of predictions, with patient-level confidence intervals, and the report that shows them."""
