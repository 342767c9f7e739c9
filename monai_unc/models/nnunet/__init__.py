"""nnU-Net's trained-model folders."""
