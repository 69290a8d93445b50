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

  # One BeamSearch step after 512 tokens, penalties and bans included, against PyTorch's log-softmax and top-k alone.
  BS1: {about: "Beam step, 1 request of 4 beams", workload: beam_step, with: {requests: 1, beams: 4}}
  BS2: {about: "Beam step, 32 requests of 4 beams", workload: beam_step, with: {requests: 32, beams: 4}}
  BS3: {about: "Beam step, 4 requests of 64 beams", workload: beam_step, with: {requests: 4, beams: 64}}
