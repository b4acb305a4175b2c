"""The torch back end: devices, backbones, pretrained weights, adapters and the training loop."""
