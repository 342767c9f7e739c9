# Pretrained nnU-Net v1 for Task005 Prostate. Licence: CC BY-NC 4.0, for non-commercial use only.
# No hash is known here. The download on first use, which needs no such file, checks the one in Zenodo's record.
large_files:
- path: "models/Task005_Prostate.zip"
  url: "https://zenodo.org/record/4485926/files/Task005_Prostate.zip?download=1"
  hash_val: ""
  hash_type: ""
