# Points away from the main rows, where a cliff would hide: odd lengths, extreme batches, GQA ratios and pages.
rows:
  Z1: {about: "1 prompt of 128", workload: prompts, with: {batch: 1, tokens: 128}, floor: 0.9}
  Z2: {about: "512 prompts of 128", workload: prompts, with: {batch: 512, tokens: 128}, floor: 0.9}
  Z3: {about: "1 prompt of 1,000", workload: prompts, with: {batch: 1, tokens: 1000}, floor: 0.9}
  Z4: {about: "64 prompts of 333", workload: prompts, with: {batch: 64, tokens: 333}, floor: 0.9}
  Z5: {about: "1 prompt of 4,097", workload: prompts, with: {batch: 1, tokens: 4097}, floor: 0.9}
  Z6: {about: "1 prompt of 65,536", workload: prompts, with: {batch: 1, tokens: 65536}, floor: 0.9}
  Z7: {about: "4 prompts of 2,049, 32/32 heads", workload: prompts, with: {batch: 4, tokens: 2049, heads: 32, kv_heads: 32}, floor: 0.9}
  Z8: {about: "4 prompts of 2,049, 28/4 heads", workload: prompts, with: {batch: 4, tokens: 2049, heads: 28, kv_heads: 4}, floor: 0.9}
  Z9: {about: "4 prompts of 2,049, 32/2 heads", workload: prompts, with: {batch: 4, tokens: 2049, heads: 32, kv_heads: 2}, floor: 0.9}
  Z10: {about: "4 prompts of 2,049, fp16", workload: prompts, with: {batch: 4, tokens: 2049, dtype: fp16}, floor: 0.9}
  Z11: {about: "1 request of 128 keys", workload: cached, with: {batch: 1, keys: 128}, floor: 0.9}
  Z12: {about: "512 requests of 128 keys", workload: cached, with: {batch: 512, keys: 128}, floor: 0.9}
  Z13: {about: "512 requests of 1,001 keys", workload: cached, with: {batch: 512, keys: 1001}, floor: 0.9}
  Z14: {about: "8 requests of 4,097 keys", workload: cached, with: {batch: 8, keys: 4097}, floor: 0.9}
  Z15: {about: "1 request of 65,536 keys", workload: cached, with: {batch: 1, keys: 65536}, floor: 0.9}
  Z16: {about: "16 requests of 4,097 keys, 32/32 heads", workload: cached, with: {batch: 16, keys: 4097, heads: 32, kv_heads: 32}, floor: 0.9}
  Z17: {about: "16 requests of 4,097 keys, 28/4 heads", workload: cached, with: {batch: 16, keys: 4097, heads: 28, kv_heads: 4}, floor: 0.9}
  Z18: {about: "16 requests of 4,097 keys, 32/2 heads", workload: cached, with: {batch: 16, keys: 4097, heads: 32, kv_heads: 2}, floor: 0.9}
  Z19: {about: "16 requests of 4,097 keys, pages of 1", workload: cached, with: {batch: 16, keys: 4097, page_size: 1}, floor: 0.9}
  Z20: {about: "16 requests of 4,097 keys, pages of 64", workload: cached, with: {batch: 16, keys: 4097, page_size: 64}, floor: 0.9}
  Z21: {about: "16 requests of 4,097 keys, fp16", workload: cached, with: {batch: 16, keys: 4097, dtype: fp16}, floor: 0.9}
  Z22: {about: "1 chunk of 128 over 65,536 keys", workload: cached, with: {batch: 1, keys: 65536, queries: 128}, floor: 0.9}
  Z23: {about: "1 chunk of 512 over 32,768 keys", workload: cached, with: {batch: 1, keys: 32768, queries: 512}, floor: 0.9}
  Z24: {about: "8 chunks of 33 over 8,192 keys", workload: cached, with: {batch: 8, keys: 8192, queries: 33}, floor: 0.9}
  Z25: {about: "2 chunks of 1,024 over 8,192 keys, pages of 1", workload: cached, with: {batch: 2, keys: 8192, queries: 1024, page_size: 1}, floor: 0.9}
  Z26: {about: "2 chunks of 1,024 over 8,192 keys, pages of 64", workload: cached, with: {batch: 2, keys: 8192, queries: 1024, page_size: 64}, floor: 0.9}
  Z27: {about: "1 chunk of 300 over 32,768 keys", workload: cached, with: {batch: 1, keys: 32768, queries: 300}, floor: 0.9}
  Z28: {about: "1 chunk of 128 over 2,048 keys", workload: cached, with: {batch: 1, keys: 2048, queries: 128}, floor: 0.9}
  Z29: {about: "4 chunks of 16 over 8,192 keys", workload: cached, with: {batch: 4, keys: 8192, queries: 16}, floor: 0.9}
  Z30: {about: "2 chunks of 40 over 16,384 keys, 28/4 heads", workload: cached, with: {batch: 2, keys: 16384, queries: 40, heads: 28, kv_heads: 4}, floor: 0.9}
  Z31: {about: "64 prompts of 150, 28/4 heads", workload: prompts, with: {batch: 64, tokens: 150, heads: 28, kv_heads: 4}, floor: 0.9}
  Z32: {about: "1 prompt of 8,192, 1/1 heads", workload: prompts, with: {batch: 1, tokens: 8192, heads: 1, kv_heads: 1}, floor: 0.9}
