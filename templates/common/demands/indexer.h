// The demands of the indexer, beyond the shared ones.
#pragma once

#define ATTNGEN_INDEXER_DEMANDS(X)
