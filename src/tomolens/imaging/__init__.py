"""Array operations on stacks and lesions: breast masks, crops, distortions and segmentation."""
