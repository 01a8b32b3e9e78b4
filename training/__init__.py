"""Recipes, augmentation and export: the only code that uses torch."""
