"""Model inference: resumable batches, the worker-process model, occlusion maps and distortion previews."""
