"""Calibrating and measuring the pipeline on labelled images."""
