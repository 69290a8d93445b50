// The demands of the cache's operations, beyond the shared ones.
#pragma once

#define ATTNGEN_CACHE_DEMANDS(X)
