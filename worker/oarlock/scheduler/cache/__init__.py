"""Which pages of the KV cache each sequence holds, and which prefixes they can resume."""
