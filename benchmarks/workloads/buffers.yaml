# attngen.buffers against a plain copy that moves as many bytes. Rows of 50,257 start at every alignment.
rows:
  BU1: {about: Fill 512 MiB, workload: fill, with: {rows: 2048, width: 131072}, floor: 0.8}
  BU2: {about: "Fill 2K rows of 50,257", workload: fill_batch, with: &odd {rows: 2048, width: 50257}, floor: 0.8}
  BU3: {about: "Gather 1K rows of 128,256", workload: gather_batch, with: &even {rows: 1024, width: 128256}, floor: 0.8}
  BU4: {about: "Gather 2K rows of 50,257", workload: gather_batch, with: *odd, floor: 0.8}
  BU5: {about: Gather 1M rows of 128, workload: gather_batch, with: {rows: 1048576, width: 128}, floor: 0.8}
  BU6: {about: Copy 1K ranges of any size, workload: copy_batch, with: *even, floor: 0.8}
  BU7: {about: Copy 128K ranges of any size, workload: copy_batch, with: {rows: 131072, width: 1024}, floor: 0.8}
  BU8: {about: Tile 1K rows to 4 beams, workload: tile_beams, with: *even, floor: 0.8}
  BU9: {about: Scatter 2K rows to 4 beams, workload: scatter_beams, with: *odd, floor: 0.8}
  BU10: {about: Merge 32 steps of 32 rows, workload: merge_logits, with: *even, floor: 0.8}
