"""The state of a viewer session. Each controller is the only writer of its attributes and has no widgets."""
