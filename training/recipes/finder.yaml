recipe: finder
steps: 8000
batch: 128
augmentation: 1.2
cells_per_class: 400
