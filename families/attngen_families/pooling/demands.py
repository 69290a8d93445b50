"""What the pooling kernel demands of the values in its tensors, beyond the shared demands."""

DEMANDS = {"state_page_table": "state_page_table must name pages of the state"}
