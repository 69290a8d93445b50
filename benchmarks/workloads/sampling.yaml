# Sampling from float32 logits over a vocabulary of 128,256. The fields are those of attention.yaml.
version: 1
rows:
  S1:
    about: Sample 1 row, top-k 50 and top-p 0.9
    workload: sample
    with: {rows: 1, top_k: 50, top_p: 0.9}
    recorded: {flashinfer: 58.2}
    floor: 2.00
    target: 4.00
  S2:
    about: Sample 256 rows, top-k 50 and top-p 0.9
    workload: sample
    with: {rows: 256, top_k: 50, top_p: 0.9}
    recorded: {flashinfer: 148.6}
    floor: 1.30
    target: 2.40
  S3:
    about: Sample 64 rows, top-p 0.9
    workload: sample
    with: {rows: 64, top_p: 0.9}
    recorded: {flashinfer: 121.0}
    floor: 1.50
    target: 3.00
