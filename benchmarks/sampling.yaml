# Sampling from float32 logits over a vocabulary of 128,256. The fields are those of rows.yaml.
version: 1
rows:
  S1:
    about: sample 1 row, k 50, p 0.9
    workload: sample
    with: {rows: 1, top_k: 50, top_p: 0.9}
    recorded: {flashinfer: 58.2}
    floor: 2.00
    target: 4.00
  S2:
    about: sample 256 rows, k 50, p 0.9
    workload: sample
    with: {rows: 256, top_k: 50, top_p: 0.9}
    recorded: {flashinfer: 148.6}
    floor: 1.30
    target: 2.40
  S3:
    about: sample 64 rows, p 0.9
    workload: sample
    with: {rows: 64, top_p: 0.9}
    recorded: {flashinfer: 121.0}
    floor: 1.50
    target: 3.00
