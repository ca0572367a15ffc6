"""What `gloo` and `nccl` share: dispatch and combine over torch.distributed."""
