// The demands of the cache's operations, beyond the shared ones.
#pragma once

#define ATTNGEN_CACHE_DEMANDS(X) X(kv_lens_in_rope, "kv_lens must not give positions past the RoPE tables")
