"""Fitting the classifier to one laboratory, and measuring it on labelled images."""
