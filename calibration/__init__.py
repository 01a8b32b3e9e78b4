"""Temperature, conformal sets, head fitting and metrics: arrays in, values out."""
