"""Runs the `sm_80` code of the kernels on any GPU, by making the driver compile their PTX."""
