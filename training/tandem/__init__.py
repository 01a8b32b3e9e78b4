"""The two-step tandem, as ResNet-101 networks or as heads on the members."""
