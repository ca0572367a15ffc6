"""`nccl-ep`: NVIDIA's NCCL EP, with its low-latency or its high-throughput kernels."""
