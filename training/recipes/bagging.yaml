recipe: bagging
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
cells_per_class: 300
epochs: 15
network:
  architecture: efficientnet_b3
  weights: timm/efficientnet_b3.ra2_in1k
  margin_px: 8
  side_px: 192
  dropout: 0.2
  rate: 1.0e-3
heads: 10
member_heads: 5
rule: mean
