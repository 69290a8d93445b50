# What is measured. `workload` names a function of attention.py, and `with` holds its arguments. Unless a row
# says otherwise it is causal and bf16, with head size 128, 32 query and 8 KV heads, and pages of 16.
# `about` names it in the manual, so it is in words and mentions no other row.
#
# A row's ratio is the fastest other candidate's time over attngen's, so above 1 is ahead. It must reach
# `floor`, and aims at `target`.
# `recorded` is the fastest peer's time on `recorded_on` (torch 2.11, CUDA 13.0), taken by the method
# of timing.py. On that type of card it stands in for a peer that did not run.
version: 1
recorded_on: NVIDIA H100 80GB HBM3
rows:
  P1:
    about: 4 prompts of 4K
    workload: prefill
    with: &p1 {batch: 4, tokens: 4096}
    recorded: {fa3: 777.5}
    floor: 0.95
    target: 1.05
  P2:
    about: 1 prompt of 16K
    workload: prefill
    with: &p2 {batch: 1, tokens: 16384}
    recorded: {fa3: 2855.1}
    floor: 0.95
    target: 1.02
  P3:
    about: 2 prompts of 8K, no mask, 16/16 heads
    workload: prefill
    with: &p3 {batch: 2, tokens: 8192, heads: 16, kv_heads: 16, causal: false}
    recorded: {fa3: 1452.6}
    floor: 0.93
    target: 1.02
  P4:
    about: 16 prompts of 1K
    workload: prefill
    with: &p4 {batch: 16, tokens: 1024}
    recorded: {fa3: 261.9}
    floor: 0.98
    target: 1.12
  P5:
    about: 32 ragged prompts of up to 8K
    workload: prefill
    with: {batch: 32, tokens: 8192, ragged: true}
    recorded: {fa3: 1415.3}
    floor: 0.95
    target: 1.08
  P6:
    about: 4 prompts of 4K, head size 64, 64/8 heads
    workload: prefill
    with: {<<: *p1, heads: 64, dim: 64}
    recorded: {fa3: 1095.4}
    floor: 0.92
    target: 1.08
  P7:
    about: 2 prompts of 8K, head size 256, 16/8 heads
    workload: prefill
    with: &p7 {batch: 2, tokens: 8192, heads: 16, dim: 256}
    recorded: {fa3: 1380.6}
    floor: 0.92
    target: 1.02
  P8:
    about: 2 prompts of 4K, head size 192/128, 64/64 heads
    workload: prefill
    with: {batch: 2, tokens: 4096, heads: 64, kv_heads: 64, dim: 192, dim_v: 128}
    recorded: {fa3: 984.9}
    floor: 0.92
    target: 1.04

  V1:
    about: 2 prompts of 8K, softcap, head size 256, 16/8 heads
    workload: prefill
    with: {<<: *p7, softcap: 50.0}
    recorded: {fa3: 1461.9}
    floor: 0.92
    target: 1.02
  V2:
    about: 4 prompts of 4K, ALiBi, 32/32 heads
    workload: prefill
    with: {<<: *p1, kv_heads: 32, alibi: true}
    recorded: {fmha_v2: 1329.9}
    floor: 1.30
    target: 1.60
  V3:
    about: 1 prompt of 16K, window of 1K
    workload: prefill
    with: {<<: *p2, window_left: 1023}
    recorded: {fa3: 467.7}
    floor: 0.95
    target: 1.10
  V4:
    about: 2 chunks of 2K over 16K paged keys
    workload: paged
    with: &v4 {batch: 2, queries: 2048, keys: 16384}
    recorded: {fa3: 1585.8}
    floor: 0.95
    target: 1.10

  D1:
    about: 64 requests of 4K keys
    workload: paged
    with: &d1 {batch: 64, keys: 4096}
    recorded: {fa3: 354.0}
    floor: 0.97
    target: 1.01
  D2:
    about: 1 request of 32K keys
    workload: paged
    with: &d2 {batch: 1, keys: 32768}
    recorded: {fa3: 58.3}
    floor: 0.97
    target: 1.12
  D3:
    about: 1 request of 1K keys
    workload: paged
    with: {batch: 1, keys: 1024}
    recorded: {flashinfer: 14.9}
    floor: 1.00
    target: 1.50
  D4:
    about: 128 ragged requests of up to 32K keys
    workload: paged
    with: &d4 {batch: 128, keys: 32768, ragged: true}
    recorded: {fa3: 250.8}
    floor: 0.95
    target: 1.03
  D5:
    about: 64 requests of 4K keys, FP8 cache
    workload: paged
    with: {<<: *d1, cache: fp8}
    recorded: {xqa: 196.6}
    floor: 0.92
    target: 1.06
  D6:
    about: 16 requests of 8K keys, 4 drafts each, 64/8 heads
    workload: paged
    with: {batch: 16, queries: 4, keys: 8192, heads: 64}
    recorded: {fa3: 183.1}
    floor: 0.95
    target: 1.02

  # The portable back end against PyTorch's FlashAttention-2.
  B1: {about: "Portable kernel, 4 prompts of 4K", workload: portable, with: *p1, floor: 0.9}
  B2: {about: "Portable kernel, 1 prompt of 16K", workload: portable, with: *p2, floor: 0.9}
  B3: {about: "Portable kernel, 2 prompts of 8K, no mask, 16/16 heads", workload: portable, with: *p3, floor: 0.9}
  B4: {about: "Portable kernel, 16 prompts of 1K", workload: portable, with: *p4, floor: 0.9}

  # A mixed batch may take 1.1 times as long as its halves run apart. Each half is [count, queries, keys].
  X1:
    about: 64 decodes over 4K keys, with 2 prompts of 2K
    workload: mixed
    with: {first: [64, 1, 4096], second: [2, 2048, 2048]}
    floor: 0.91
  X2:
    about: 128 decodes over 2K keys, with a chunk of 512 over 8K
    workload: mixed
    with: {first: [1, 512, 8192], second: [128, 1, 2048]}
    floor: 0.91
  X3:
    about: 2 decodes over 32K keys, with 8 prompts of 256
    workload: mixed
    with: {first: [2, 1, 32768], second: [8, 256, 256]}
    floor: 0.91
  X4:
    about: 32 requests of 4 drafts over 4K keys, with a prompt of 1K
    workload: mixed
    with: {first: [32, 4, 4096], second: [1, 1024, 1024]}
    floor: 0.91

  # append_kv against a plain copy that moves as many bytes.
  A1: {about: "Append 16K tokens with RoPE", workload: append, with: {tokens: 16384}, floor: 0.8}
  A2: {about: "Append 16K tokens without RoPE", workload: append, with: {tokens: 16384, rope: false}, floor: 0.8}
  A3: {about: "Append 16K tokens with RoPE, FP8 cache", workload: append, with: {tokens: 16384, cache: fp8}, floor: 0.8}
  A4: {about: "Append 16K tokens with RoPE, INT8 cache", workload: append, with: {tokens: 16384, cache: int8}, floor: 0.8}
  A5: {about: "Append 16K tokens with RoPE, NVFP4 cache", workload: append, with: {tokens: 16384, cache: nvfp4}, floor: 0.8}

  # Each cache format against a bf16 cache.
  K1: {about: "FP8 cache, decode of 64 requests of 4K keys", workload: cache_format, with: {<<: *d1, cache: fp8}}
  K2: {about: "INT8 cache, decode of 64 requests of 4K keys", workload: cache_format, with: {<<: *d1, cache: int8}}
  K3: {about: "NVFP4 cache, decode of 64 requests of 4K keys", workload: cache_format, with: {<<: *d1, cache: nvfp4}}
  K4: {about: "FP8 cache, 2 chunks of 2K over 16K keys", workload: cache_format, with: {<<: *v4, cache: fp8}}
  K5: {about: "INT8 cache, 2 chunks of 2K over 16K keys", workload: cache_format, with: {<<: *v4, cache: int8}}
  K6: {about: "NVFP4 cache, 2 chunks of 2K over 16K keys", workload: cache_format, with: {<<: *v4, cache: nvfp4}}

  # batch_invariant=True against the default.
  N1: {about: "Invariant decode, 64 requests of 4K keys", workload: invariant, with: *d1}
  N2: {about: "Invariant decode, 1 request of 32K keys", workload: invariant, with: *d2}
  N3: {about: "Invariant decode, 128 ragged requests of up to 32K keys", workload: invariant, with: *d4}
  N4: {about: "Invariant prefill, 2 chunks of 2K over 16K keys", workload: invariant, with: *v4}

  # A variant of the spec's own against the built-in one.
  # It needs a library of tests/families/attention/variants/variants.yaml.
  U1: {about: "ALiBi as an expression, 4 prompts of 4K, 32/32 heads", workload: alibi_expression, with: {<<: *p1, kv_heads: 32}, floor: 0.91}
  U2: {about: "Documents of 1,000 as an expression, 2 prompts of 8K, 16/16 heads", workload: documents_expression, with: *p3, floor: 3.0}

  # Masks and biases (see patterns.py) against the same call without.
  G1:
    about: A quarter of the 128 x 128 blocks, 2 prompts of 8K, 16/16 heads
    workload: patterned
    with: {<<: *p3, pattern: quarter_of_blocks}
    floor: 3.0
  G2: {about: "Chunks of 2K, 1 prompt of 16K", workload: patterned, with: {<<: *p2, pattern: chunks}}
  G3: {about: "Bit mask of documents, 2 prompts of 8K, 16/16 heads", workload: patterned, with: {<<: *p3, pattern: documents}}
  G4: {about: "Mask of random bits, 2 prompts of 8K, 16/16 heads", workload: patterned, with: {<<: *p3, pattern: random_bits}}
  G5:
    about: Dense bias, 4 prompts of 4K, head size 64, 16/16 heads
    workload: patterned
    with: &g5 {<<: *p1, heads: 16, kv_heads: 16, dim: 64, causal: false, pattern: dense_bias}
  G6: {about: "T5's bias, 4 prompts of 4K, head size 64, 16/16 heads", workload: patterned, with: {<<: *g5, pattern: t5_bias}}

  # Encoders, images and video. SageAttention and FastVideo's sparse kernel are only recorded, never run.
  Y-size-96-prefill:
    about: 4 prompts of 4K, head size 96, 32/32 heads
    workload: prefill
    with: {batch: 4, tokens: 4096, kv_heads: 32, dim: 96}
    recorded: {fa3: 714.6}
    floor: 1.00
    target: 1.08
  Y-vision-72:
    about: 8 images of 4K tokens, 16 heads of size 72
    workload: unmasked
    with: &vision {batch: 8, tokens: 4096, heads: 16, dim: 72}
    recorded: {fa3: 1447.4}
    floor: 1.08
    target: 1.20
  Y-vision-80:
    about: 8 images of 4K tokens, 16 heads of size 80
    workload: unmasked
    with: {<<: *vision, dim: 80}
    recorded: {fa3: 1434.3}
    floor: 1.10
    target: 1.22
  Y-encoder:
    about: 256 ragged texts of up to 512, 12 heads of size 64
    workload: prefill
    with: {batch: 256, tokens: 512, ragged: true, heads: 12, kv_heads: 12, dim: 64, causal: false}
    recorded: {fa3: 121.7}
    floor: 1.28
    target: 1.80
  Y-encoder-32:
    about: 128 texts of 256, 12 heads of size 32
    workload: unmasked
    with: {batch: 128, tokens: 256, heads: 12, dim: 32}
    recorded: {cudnn: 78.5}
    floor: 1.00
    target: 1.25
  Y-video:
    about: A video of 32,760 tokens, 12 heads
    workload: unmasked
    with: &video {batch: 1, tokens: 32760, heads: 12, dim: 128}
    recorded: {fa3: 8664.5}
    floor: 1.00
    target: 1.04
  Y-video-cross:
    about: A video of 32,760 tokens over 512 keys, 12 heads
    workload: unmasked
    with: {<<: *video, keys: 512}
    recorded: {fa3: 180.8}
    floor: 1.05
    target: 1.15
  Y-video-sage:
    about: A video of 32,760 tokens, 12 heads, Sage with its quantising
    workload: sage
    with: *video
    recorded: {sageattention: 8050.4}
    floor: 1.00
    target: 1.15
  Y-sparse-128:
    about: An eighth of the 128 x 128 blocks of 32K tokens, 12 heads
    workload: block_sparse
    with: &sparse {<<: *video, tokens: 32768, block: 128, one_in: 8}
    recorded: {fastvideo: 1601.1}
    floor: 1.30
    target: 1.42
  Y-sparse-64:
    about: An eighth of the 64 x 64 blocks of 32K tokens, 12 heads
    workload: block_sparse
    with: {<<: *sparse, block: 64}
    recorded: {fastvideo: 1591.9}
    floor: 0.95
    target: 1.10
  Y-dense-bias:
    about: Dense bias, 4 texts of 4K, 16 heads of size 64
    workload: biased
    with: {batch: 4, tokens: 4096, heads: 16, dim: 64}
    recorded: {cudnn: 1078.5}
    floor: 1.00
    target: 1.30
  Y-dense-mask:
    about: Mask of random bits, 2 texts of 8K, 16 heads
    workload: bit_masked
    with: {batch: 2, tokens: 8192, heads: 16, dim: 128}
    recorded: {cudnn: 3217.7}
    floor: 1.50
    target: 1.90

  # Lists of key blocks against attending every key.
  L1:
    about: 64 listed blocks of 64, decode of 16 requests of 32K keys
    workload: listed
    with: {batch: 16, keys: 32768, block_size: 64, blocks: 64}
  L2: {about: "128 listed blocks of 16, decode of 1 request of 32K keys", workload: listed, with: {<<: *d2, block_size: 16, blocks: 128}}
  L3: {about: "32 listed blocks of 64, 2 chunks of 2K over 16K keys", workload: listed, with: {<<: *v4, block_size: 64, blocks: 32}}
  L4:
    about: 16 listed blocks of 64 a query, 2 chunks of 2K over 16K keys, 32/2 heads
    workload: listed
    with: {<<: *v4, kv_heads: 2, block_size: 64, blocks: 16, by_query: true}
  L5:
    about: 16 listed blocks of 128 a query, 2 chunks of 2K over 16K keys, 64/4 heads
    workload: listed
    with: &l5 {<<: *v4, heads: 64, kv_heads: 4, block_size: 128, blocks: 16, by_query: true}
  L6:
    about: 16 blocks of 128 a query, from lists that overlap, 2 chunks of 2K over 16K keys, 64/4 heads
    workload: listed
    with: {<<: *l5, overlapping: true}
  L7: {about: "512 listed blocks of 4, 2 chunks of 2K over 16K keys", workload: listed, with: {<<: *v4, block_size: 4, blocks: 512}}

  # Head size 512 against size 256 with twice the heads.
  W1:
    about: Head size 512, 2 prompts of 8K, 8/4 heads
    workload: wide
    with: {workload: prefill, batch: 2, tokens: 8192, heads: 8, kv_heads: 4}
  W2:
    about: Head size 512, decode of 64 requests of 4K keys, 16/2 heads
    workload: wide
    with: {<<: *d1, workload: paged, heads: 16, kv_heads: 2}

  # Host time of one eager call, which may be at most `host_limit` microseconds.
  H1: {about: Host time of attention, workload: prefill, with: {batch: 1, tokens: 128}, host_limit: 20}
  H2: {about: Host time of decode, workload: paged, with: {batch: 2, keys: 1024}, host_limit: 20}
  H3: {about: Host time of append_kv, workload: append, with: {tokens: 16}, host_limit: 20}
  H4:  # more tiles than multiprocessors, so the call also clears the counter that deals them out
    about: Host time of attention with many tiles
    workload: prefill
    with: {batch: 5, tokens: 128, kv_heads: 32, dim: 64}
    host_limit: 20
  # Forward and backward together. FlashAttention-3 was in its default mode, whose gradients differ from run to run.
  train-128:
    about: 4 sequences of 4K, 32/8 heads
    workload: training_step
    with: {batch: 4, tokens: 4096, heads: 32, kv_heads: 8, dim: 128}
    recorded: {fa3: 3439.6}
    floor: 0.92
    target: 1.08
  train-128-full:
    about: 2 sequences of 8K, no mask, 16/16 heads
    workload: training_step
    with: {batch: 2, tokens: 8192, heads: 16, kv_heads: 16, dim: 128, causal: false}
    recorded: {fa3: 5690.7}
    floor: 0.92
    target: 1.03
  train-64:
    about: 4 sequences of 4K, head size 64, 32/32 heads
    workload: training_step
    with: {batch: 4, tokens: 4096, heads: 32, kv_heads: 32, dim: 64}
    recorded: {fa3: 1944.9}
    floor: 0.90
    target: 1.05
  train-256:
    about: 2 sequences of 8K, head size 256, 16/8 heads
    workload: training_step
    with: {batch: 2, tokens: 8192, heads: 16, kv_heads: 8, dim: 256}
    recorded: {fa3: 7347.7}
    floor: 0.85
    target: 1.05
