recipe: dlbcnet
classes:
  - neutrophil
  - lymphocyte
  - reactive_lymphocyte
  - monocyte
  - eosinophil
  - basophil
  - immature_granulocyte
  - blast
  - erythroblast
  - platelet
  - smudge
cells_per_class: 300
epochs: 15
network:
  architecture: resnet50
  weights: timm/resnet50.a1_in1k
  dropout: 0.1
  rate: 3.0e-3
width: 128
units: 400
