recipe: tandem
classes: [neutrophil, eosinophil, basophil, monocyte, lymphocyte, reactive_lymphocyte, erythroblast]
class_weights:
  neutrophil: 0.5
  eosinophil: 0.4
  basophil: 0.6
  monocyte: 1.3
  lymphocyte: 1.5
  reactive_lymphocyte: 2.5
epochs: 2.5
augmentation: 0.5
network:
  architecture: resnet101
  weights: timm/resnet101.a1_in1k
  margin_px: 16
  dropout: 0.2
  rate: 6.0e-4
shared_layers: 3
stage_length: 0.3
stage_rate: 2.0e-4
