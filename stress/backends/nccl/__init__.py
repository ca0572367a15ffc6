"""`nccl`: torch.distributed on GPUs."""
