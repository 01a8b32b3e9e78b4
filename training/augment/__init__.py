"""Other stains, microscopes and cameras, imitated on whole batches on the training device."""
