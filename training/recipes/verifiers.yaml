recipe: verifiers
classes: [monocyte, lymphocyte, reactive_lymphocyte, erythroblast]
class_weights: {reactive_lymphocyte: 2}
epochs: 10
augmented_share: 0.3
dropout: 0.5
rate: 3.0e-4
