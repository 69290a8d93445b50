# Top-k, selection from queries, and the gapped matrix product. The fields are those of attention.yaml.
rows:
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
