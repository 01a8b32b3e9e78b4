recipe: verifiers
classes: [monocyte, lymphocyte, reactive_lymphocyte, erythroblast]
cells_per_class: 900
epochs: 10
augmented_share: 0.3
dropout: 0.5
rate: 3.0e-4
# Validation has no healthy patient in a strange stain, so it would choose more reactive cells.
join: {reactive_odds: [0.5, 1], trusts: [0.25, 0.5]}
