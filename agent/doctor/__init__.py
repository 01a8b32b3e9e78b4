"""Checks of a station, each with a remedy. They change nothing."""
