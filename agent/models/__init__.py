"""Bundles, the back ends that run their networks, and the heads on top."""
