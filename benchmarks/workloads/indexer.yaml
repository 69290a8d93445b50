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
