# One BeamSearch step after 512 tokens, penalties and bans included, against PyTorch's log-softmax and top-k alone.
rows:
  BS1: {about: "Beam step, 1 request of 4 beams", workload: step, with: {requests: 1, beams: 4}}
  BS2: {about: "Beam step, 32 requests of 4 beams", workload: step, with: {requests: 32, beams: 4}}
  BS3: {about: "Beam step, 4 requests of 64 beams", workload: step, with: {requests: 4, beams: 64}}
