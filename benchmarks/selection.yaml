# Top-k, selection from queries, and the gapped matrix product. The fields are those of rows.yaml.
rows:
  I3:
    about: Top 2,048 of 32K, 128 rows
    workload: topk
    with: &i3 {rows: 128, columns: 32768}
    recorded: {flashinfer: 36.0}
    floor: 1.00
    target: 1.50
  I4:
    about: Gapped FP8 GEMM 4K x 32K x 512
    workload: gapped_gemm
    with: &i4 {m: 4096, n: 32768, k: 512}
    recorded: {deep_gemm: 142.4}
    floor: 0.88
    target: 1.02

  TK1: {about: I3 in bf16, workload: topk, with: {<<: *i3, dtype: bfloat16}}
  TK2: {about: I3 with all scores equal, workload: topk, with: {<<: *i3, equal: true}}
  TK3: {about: "Top 2,048 of 128K, 1 row", workload: topk, with: {rows: 1, columns: 131072}}
  TK4: {about: "Top 2,048 of 128K, 128 rows", workload: topk, with: {rows: 128, columns: 131072}}
  TK5: {about: "I3 with 4,096 rows", workload: topk, with: {<<: *i3, rows: 4096}}
  TK6: {about: "I1's top 2,048 within 256 MiB", workload: select, with: {queries: 4096, keys: 32768}}

  GG1: {about: I4 with 128 rows, workload: gapped_gemm, with: {<<: *i4, m: 128}}
  GG2: {about: Gapped FP8 GEMM 4K x 8K x 512, workload: gapped_gemm, with: {<<: *i4, n: 8192}}
  GG3: {about: Gapped FP8 GEMM 4K x 8K x 4K, workload: gapped_gemm, with: {<<: *i4, n: 8192, k: 4096}}
