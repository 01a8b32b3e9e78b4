"""The daemon that joins folder, pipeline, store and broker."""
