"""In an engine's process on the CPU, checks the states that DeepSeek-V4's compressors read.

A wrong state spoils one compressed row in hundreds, which an answer would hardly show.
"""

import collections

import torch

from attngen._layer import compression


def check_from_now_on():
    compress_kv, projected = compression.compress_kv, collections.defaultdict(list)

    def checked(values, gates, cache, page_table, kv_lens, **options):
        ratio, bias, state = options["ratio"], options["gate_bias"], options.get("state")
        layer = options["norm_weight"].data_ptr()
        for request, end in enumerate([] if values.is_meta or state is None else kv_lens.tolist()):
            first, stop = options["cu_seqlens_q"][request : request + 2].tolist()
            begin, table = end - (stop - first), options["state_page_table"][request]
            for position in range(max(begin // ratio - options["overlap"], 0) * ratio, begin):
                page, offset = divmod(position % (len(table) * state.shape[1]), state.shape[1])
                found = state[table[page], offset, 0]
                assert any(map(found.equal, projected[layer, position])), f"the state of {position}"
            for row, position in zip(range(first, stop), range(begin, end), strict=True):
                token = torch.cat([values[row], gates[row] + (0 if bias is None else bias[position % ratio])])
                projected[layer, position].append(token)
        compress_kv(values, gates, cache, page_table, kv_lens, **options)

    compression.compress_kv = checked
