/* The C interface of an attngen library: attention and its cache. The rest has headers in attngen/. */
#ifndef ATTNGEN_H_
#define ATTNGEN_H_

#include "attngen/append_kv.h"
#include "attngen/attention.h"
#include "attngen/core.h"
#include "attngen/merge.h"
#include "attngen/move_kv.h"

#endif /* ATTNGEN_H_ */
