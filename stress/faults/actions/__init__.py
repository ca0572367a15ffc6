"""The means by which faults act: the GPU, a helper process, the lab and the soft NIC."""
