"""From cells to cases: identity, repeats, the differential and screening flags."""
