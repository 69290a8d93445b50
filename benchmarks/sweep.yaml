# Points away from the main rows, where a cliff would hide: odd lengths, extreme batches, GQA ratios and pages.
rows:
  Z1: {about: "1 x 128", workload: prompts, with: {batch: 1, tokens: 128}, floor: 0.9}
  Z2: {about: "512 x 128", workload: prompts, with: {batch: 512, tokens: 128}, floor: 0.9}
  Z3: {about: "1 x 1000", workload: prompts, with: {batch: 1, tokens: 1000}, floor: 0.9}
  Z4: {about: "64 x 333", workload: prompts, with: {batch: 64, tokens: 333}, floor: 0.9}
  Z5: {about: "1 x 4097", workload: prompts, with: {batch: 1, tokens: 4097}, floor: 0.9}
  Z6: {about: "1 x 65536", workload: prompts, with: {batch: 1, tokens: 65536}, floor: 0.9}
  Z7: {about: "4 x 2049, 32/32", workload: prompts, with: {batch: 4, tokens: 2049, heads: 32, kv_heads: 32}, floor: 0.9}
  Z8: {about: "4 x 2049, 28/4", workload: prompts, with: {batch: 4, tokens: 2049, heads: 28, kv_heads: 4}, floor: 0.9}
  Z9: {about: "4 x 2049, 32/2", workload: prompts, with: {batch: 4, tokens: 2049, heads: 32, kv_heads: 2}, floor: 0.9}
  Z10: {about: "4 x 2049, fp16", workload: prompts, with: {batch: 4, tokens: 2049, dtype: fp16}, floor: 0.9}
  Z11: {about: "Decode 1 x 128", workload: cached, with: {batch: 1, keys: 128}, floor: 0.9}
  Z12: {about: "Decode 512 x 128", workload: cached, with: {batch: 512, keys: 128}, floor: 0.9}
  Z13: {about: "Decode 512 x 1001", workload: cached, with: {batch: 512, keys: 1001}, floor: 0.9}
  Z14: {about: "Decode 8 x 4097", workload: cached, with: {batch: 8, keys: 4097}, floor: 0.9}
  Z15: {about: "Decode 1 x 65536", workload: cached, with: {batch: 1, keys: 65536}, floor: 0.9}
  Z16: {about: "Decode 16 x 4097, 32/32", workload: cached, with: {batch: 16, keys: 4097, heads: 32, kv_heads: 32}, floor: 0.9}
  Z17: {about: "Decode 16 x 4097, 28/4", workload: cached, with: {batch: 16, keys: 4097, heads: 28, kv_heads: 4}, floor: 0.9}
  Z18: {about: "Decode 16 x 4097, 32/2", workload: cached, with: {batch: 16, keys: 4097, heads: 32, kv_heads: 2}, floor: 0.9}
  Z19: {about: "Decode 16 x 4097, pages of 1", workload: cached, with: {batch: 16, keys: 4097, page_size: 1}, floor: 0.9}
  Z20: {about: "Decode 16 x 4097, pages of 64", workload: cached, with: {batch: 16, keys: 4097, page_size: 64}, floor: 0.9}
  Z21: {about: "Decode 16 x 4097, fp16", workload: cached, with: {batch: 16, keys: 4097, dtype: fp16}, floor: 0.9}
  Z22: {about: "1 x 128 over 65536", workload: cached, with: {batch: 1, keys: 65536, queries: 128}, floor: 0.9}
  Z23: {about: "1 x 512 over 32768", workload: cached, with: {batch: 1, keys: 32768, queries: 512}, floor: 0.9}
  Z24: {about: "8 x 33 over 8192", workload: cached, with: {batch: 8, keys: 8192, queries: 33}, floor: 0.9}
  Z25: {about: "2 x 1024 over 8192, pages of 1", workload: cached, with: {batch: 2, keys: 8192, queries: 1024, page_size: 1}, floor: 0.9}
  Z26: {about: "2 x 1024 over 8192, pages of 64", workload: cached, with: {batch: 2, keys: 8192, queries: 1024, page_size: 64}, floor: 0.9}
  Z27: {about: "1 x 300 over 32768", workload: cached, with: {batch: 1, keys: 32768, queries: 300}, floor: 0.9}
  Z28: {about: "1 x 128 over 2048", workload: cached, with: {batch: 1, keys: 2048, queries: 128}, floor: 0.9}
  Z29: {about: "4 x 16 over 8192", workload: cached, with: {batch: 4, keys: 8192, queries: 16}, floor: 0.9}
  Z30: {about: "2 x 40 over 16384, 28/4", workload: cached, with: {batch: 2, keys: 16384, queries: 40, heads: 28, kv_heads: 4}, floor: 0.9}
  Z31: {about: "64 x 150, 28/4", workload: prompts, with: {batch: 64, tokens: 150, heads: 28, kv_heads: 4}, floor: 0.9}
  Z32: {about: "1 x 8192, 1/1", workload: prompts, with: {batch: 1, tokens: 8192, heads: 1, kv_heads: 1}, floor: 0.9}
