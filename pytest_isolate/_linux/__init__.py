"""Every process: the kernel's interfaces, with no policy."""
