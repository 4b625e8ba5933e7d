"""Triton kernels. `name.py` holds the entry point and the PyTorch reference, which is also the CPU
path; `name_triton.py` holds the kernel, and is imported only when a GPU tensor arrives."""
