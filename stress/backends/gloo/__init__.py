"""`gloo`: torch.distributed on CPUs."""
