"""The whole product on a simulated microscope."""
