"""Threads, files and progress: what the operating system does for every layer."""
