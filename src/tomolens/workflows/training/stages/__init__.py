"""The training tasks of each model component, one module per component."""
