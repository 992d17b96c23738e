"""UCX channels, with their copy and checksum kernels."""
