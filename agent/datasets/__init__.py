"""Readers of labelled images, for calibration, evaluation and training."""
