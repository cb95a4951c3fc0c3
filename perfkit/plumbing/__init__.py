"""What any program needs, and nothing that is about kernels: files, display, and torch's private API."""
