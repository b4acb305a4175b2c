"""Reusable Qt widgets and helpers. This is the lowest GUI layer: it imports no controller."""
