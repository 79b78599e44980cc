"""Small calls that reach every GPU kernel, for scripts/sanitize_gpu.py to run under compute-sanitizer."""
