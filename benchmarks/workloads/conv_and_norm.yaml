# The convolution and the norm around a linear mixer, against a plain copy that moves as many bytes.
rows:
  CV1: {about: Convolve a prompt of 8K, workload: conv, with: {channels: 8192, prompt: 8192}}
  CV2: {about: Convolve a prompt of 8K and 256 steps, workload: conv, with: {channels: 8192, prompt: 8192, steps: 256}}
  CV3: {about: Convolve 256 steps, workload: conv, with: {channels: 8192, steps: 256}}
  CV4: {about: "Convolve 256 steps, columns last", workload: conv, with: {channels: 8192, steps: 256, columns_last: true}}
  CV5: {about: Normalise 8K tokens of 32 heads, workload: norm, with: {tokens: 8192, groups: 32, group_size: 128}}
  CV6:
    about: Normalise 8K tokens in one group of 8K
    workload: norm
    with: {tokens: 8192, groups: 1, group_size: 8192, gates_first: true}
