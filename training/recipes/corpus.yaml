# What every recipe knows of the public corpus, by the `site` column of its tables.
um_per_px: {barcelona: 0.10, hopkins: 0.10, munich: 0.07, marrow: 0.09, bccd: 0.076, chula: 0.187, pig: 0.6}
untyped_sites: [bccd, pig]
label_noise: {hopkins: 0.2, marrow: 0.05, pig: 0.05}
# As published, the sets have no table: a folder on an image's path names its site.
folders:
  PBC_dataset_normal_DIB: barcelona
  Signed slides: hopkins
  AML-Cytomorphology: munich
  AML-Cytomorphology_LMU: munich
