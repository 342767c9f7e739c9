# MedSAM ViT-B. Licence: Apache-2.0, as MedSAM's repository states.
large_files:
- path: "models/medsam_vit_b.pth"
  url: "https://zenodo.org/records/10689643/files/medsam_vit_b.pth"
  hash_val: "3bb6db55bd0c9ca30b61248bca72f8d6"
  hash_type: "md5"
