"""Delivering the outbox to a broker, and taking commands from it."""
