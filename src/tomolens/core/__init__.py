"""Domain types: stacks, lesions, findings, scores and errors. No module here reads images or loads torch."""
