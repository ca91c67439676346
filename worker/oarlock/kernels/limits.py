"""The token counts at which a step changes how it runs."""

BATCH_INVARIANT_TOKENS = 32  # Up to here, a token gets the same bits among any others. All use decode attention.
SMALL_GEMM_TOKENS = BATCH_INVARIANT_TOKENS  # The most that gemv and small_gemm take. They add in one order.
CHAIN_TOKENS = SMALL_GEMM_TOKENS  # Up to here, each kernel loads its weights while the one before it runs.
MAX_VERIFY_TOKENS = BATCH_INVARIANT_TOKENS  # Or speculation would change the output.
PEER_ALL_REDUCE_TOKENS = 32  # What each rank's inbox has room for.
LISTED_TOP_K = 128  # With top-p and a larger top-k, the ranks gather whole logits to sample.
