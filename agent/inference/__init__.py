"""From a frame to cell results, under the calibration in force."""
