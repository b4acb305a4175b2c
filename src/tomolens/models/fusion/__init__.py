"""The ensemble of lesion networks that fuse crop features with TomoQA's, and their fine-tuning."""
