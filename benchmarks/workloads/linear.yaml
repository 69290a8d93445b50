# Linear attention. `workload` names a function of linear.py; attention.yaml describes the fields. Rows are bf16 with
# float32 states, and heads have size 128 unless they are Mamba-2's. The peers are only recorded, never run.
rows:
  R-gdn-prefill:
    about: Gated DeltaNet, 1 prompt of 8K, 16/32 heads
    workload: prefill
    with: &gdn {mixer: gdn, key_heads: 16, heads: 32, tokens: 8192, activated: true}
    recorded: {flashinfer: 245.7, flash_qla: 315, fla: 531}
    floor: 1.00
    target: 1.50
  R-gdn-ragged:
    about: Gated DeltaNet, 32 ragged prompts of up to 8K, 16/32 heads
    workload: prefill
    with: {<<: *gdn, batch: 32}
    recorded: {flashinfer: 462.0, flash_qla: 828, fla: 2395}
    floor: 0.95
    target: 1.15
  R-gdn-long-few-heads:
    about: Gated DeltaNet, 1 prompt of 32K, 2/8 heads
    workload: prefill
    with: {<<: *gdn, key_heads: 2, heads: 8, tokens: 32768}
    recorded: {flashinfer: 246.5, flash_qla: 388, fla: 991}
    floor: 0.95
    target: 1.30
  R-gdn-decode-1:
    about: Gated DeltaNet, 1 decode step, 16/32 heads
    workload: decode
    with: {mixer: gdn, key_heads: 16, heads: 32, batch: 1}
    recorded: {vllm: 5.9}
    floor: 0.90
    target: 1.05
  R-gdn-decode:
    about: Gated DeltaNet, 128 decode steps, 16/32 heads
    workload: decode
    with: {mixer: gdn, key_heads: 16, heads: 32, batch: 128}
    recorded: {fla: 177.2}
    floor: 0.96
    target: 1.00
  R-gdn-drafts:
    about: Gated DeltaNet, 32 requests of 4 drafts by snapshots, 16/32 heads
    workload: snapshots
    with: &drafts {mixer: gdn, key_heads: 16, heads: 32, batch: 32, tokens: 4}
    recorded: {vllm: 128.2}
    floor: 1.00
  R-gdn-drafts-replay:
    about: Gated DeltaNet, 32 requests of 4 drafts by replay, 16/32 heads
    workload: replay
    with: *drafts
    recorded: {vllm: 128.2}
    floor: 1.00
    target: 2.00
  R-kda-prefill:
    about: Kimi Delta Attention, 1 prompt of 8K, 96 heads
    workload: prefill
    with: &kda {mixer: kda, key_heads: 96, heads: 96, tokens: 8192, lower_bound: -5.0}
    recorded: {flash_kda: 965.1}
    floor: 1.00
    target: 1.40
  R-kda-few-heads:
    about: Kimi Delta Attention, 1 prompt of 8K, 12 heads
    workload: prefill
    with: {<<: *kda, key_heads: 12, heads: 12}
    recorded: {flash_kda: 412.1}
    floor: 1.00
    target: 1.60
  R-kda-decode:
    about: Kimi Delta Attention, 128 decode steps, 32 heads
    workload: decode
    with: {mixer: kda, key_heads: 32, heads: 32, batch: 128}
    recorded: {vllm: 183.3}
    floor: 0.97
    target: 1.03
  R-mamba-prefill:
    about: Mamba-2, 1 prompt of 8K, 8/128 heads of 64
    workload: prefill
    with: {mixer: mamba2, key_heads: 8, heads: 128, tokens: 8192}
    recorded: {vllm: 686.9}
    floor: 2.00
    target: 3.50
  R-mamba-decode:
    about: Mamba-2, 128 decode steps, 8/128 heads of 64
    workload: decode
    with: {mixer: mamba2, key_heads: 8, heads: 128, batch: 128}
    recorded: {vllm: 368.0}
    floor: 0.99
    target: 1.04

  # Against a plain copy that moves as many bytes.
  CV1: {about: Convolve a prompt of 8K, workload: conv, with: {channels: 8192, prompt: 8192}}
  CV2: {about: Convolve a prompt of 8K and 256 steps, workload: conv, with: {channels: 8192, prompt: 8192, steps: 256}}
  CV3: {about: Convolve 256 steps, workload: conv, with: {channels: 8192, steps: 256}}
  CV4: {about: "Convolve 256 steps, columns last", workload: conv, with: {channels: 8192, steps: 256, columns_last: true}}
  CV5: {about: Normalise 8K tokens of 32 heads, workload: norm, with: {tokens: 8192, groups: 32, group_size: 128}}
  CV6:
    about: Normalise 8K tokens in one group of 8K
    workload: norm
    with: {tokens: 8192, groups: 1, group_size: 8192, gates_first: true}
