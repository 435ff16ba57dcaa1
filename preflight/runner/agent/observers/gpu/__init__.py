"""The peaks of torch's CUDA allocator, and what fills them, on a virtual GPU or a real one."""
