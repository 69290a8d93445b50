# The indexer's logits. `workload` names a function of indexer.py; attention.yaml describes the fields. Unless a row
# says otherwise it is FP8, with 64 heads of size 128, pages of 64 and float32 logits.
rows:
  I1:
    about: Logits of 4K queries over 32K keys
    workload: packed
    with: &i1 {queries: 4096, keys: 32768}
    recorded: {deep_gemm: 1823.2}
    floor: 0.95
    target: 1.05
  I2:
    about: Paged logits, 64 requests of 2 queries over 32K keys
    workload: paged
    with: &i2 {batch: 64, next_n: 2, keys: 32768}
    recorded: {deep_gemm: 105.4}
    floor: 0.95
    target: 1.03
  I1-short:
    about: Logits of 4K queries over 4K keys
    workload: packed
    with: {queries: 4096, keys: 4096}
  I1-fp4:
    about: FP4 logits of 4K queries over 32K keys
    workload: packed
    with: {<<: *i1, format: fp4}
  I1-256:
    about: Logits of 4K queries over 32K keys, 16 heads of size 256
    workload: packed
    with: {<<: *i1, heads: 16, dim: 256}
  I1-maxima:
    about: Logits of 4K queries over 32K keys, and their maxima in blocks of 8
    workload: logit_maxima
    with: {<<: *i1, block_size: 8}
    floor: 0.90
  I1-block-maxima:
    about: Maxima in blocks of 128 of 8K bf16 queries over 64K keys, 4 heads
    workload: block_maxima
    with: {queries: 8192, keys: 65536, heads: 4, block_size: 128}
    floor: 0.90
  I2-listed:
    about: Paged logits, 64 requests over 2,048 listed blocks of 8 among 64K keys, 32 heads
    workload: listed
    with: {batch: 64, keys: 65536, heads: 32, blocks: 2048, block_size: 8}
  I2-one:
    about: Paged logits, 1 request of 1 query over 32K keys
    workload: paged
    with: {batch: 1, next_n: 1, keys: 32768}
    floor: 0.95
  I2-fp4:
    about: Paged FP4 logits, 64 requests of 2 queries over 32K keys
    workload: paged
    with: {<<: *i2, format: fp4}
  I2-page32:
    about: Paged logits, 64 requests of 2 queries over 32K keys, pages of 32
    workload: paged
    with: {<<: *i2, page_size: 32}
  I2-drafts:
    about: Paged logits, 64 requests of 4 queries over 32K keys
    workload: paged
    with: {<<: *i2, next_n: 4}
  I-quantize:
    about: Quantise 4K queries to FP8
    workload: quantize
    with: {tokens: 4096}

  # Top-k, selection from queries, and the gapped matrix product
  I3:
    about: Top 2,048 of 32K, 128 rows
    workload: topk
    with: &i3 {rows: 128, columns: 32768}
    recorded: {flashinfer: 36.0}
    floor: 1.00
    target: 1.50
  I4:
    about: Gapped product, m = 4K, n = 32K, k = 512
    workload: gapped_gemm
    with: &i4 {m: 4096, n: 32768, k: 512}
    recorded: {deep_gemm: 142.4}
    floor: 0.88
    target: 1.02

  TK1: {about: "Top 2,048 of 32K, 128 rows of bf16", workload: topk, with: {<<: *i3, dtype: bfloat16}}
  TK2: {about: "Top 2,048 of 32K, 128 rows of equal scores", workload: topk, with: {<<: *i3, equal: true}}
  TK3: {about: "Top 2,048 of 128K, 1 row", workload: topk, with: {rows: 1, columns: 131072}}
  TK4: {about: "Top 2,048 of 128K, 128 rows", workload: topk, with: {rows: 128, columns: 131072}}
  TK5: {about: "Top 2,048 of 32K, 4,096 rows", workload: topk, with: {<<: *i3, rows: 4096}}
  TK6: {about: "Select 2,048 of 32K keys for 4K queries, within 256 MiB", workload: select, with: {queries: 4096, keys: 32768}}

  GG1: {about: "Gapped product, m = 128, n = 32K, k = 512", workload: gapped_gemm, with: {<<: *i4, m: 128}}
  GG2: {about: "Gapped product, m = 4K, n = 8K, k = 512", workload: gapped_gemm, with: {<<: *i4, n: 8192}}
  GG3: {about: "Gapped product, m = 4K, n = 8K, k = 4K", workload: gapped_gemm, with: {<<: *i4, n: 8192, k: 4096}, floor: 0.95}
