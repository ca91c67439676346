// project_heads: multiplies each absorbed token's heads by their own parts of kv_b_proj. See latent.cuh.
//
// Shapes:  weights [heads * (NOPE_DIM + OUTPUT_DIM), weight_stride].
// ABSORBS: x has the queries, by token. out [rows, heads, LATENT_DIM + ROPE_DIM] gets them absorbed and rotated.
//          The next kernel starts only once the previous has ended, so that it may load pages at once.
// else:    x is [rows, heads, LATENT_DIM], or with MERGES is made from the partials. out is [tokens, heads * OUTPUT_DIM].
// Launch:  half of each SM. A block takes *items* in turn: CHUNK outputs of one head, for one of `groups` sets of rows.
//          Its weights load while the previous kernel runs.
// Order:   even and odd steps of 16 inputs are summed apart, ascending, and then added.
#include "attention/head.cuh"
#include "latent/latent.cuh"

struct Args {
  LatentWork work;
  Partials partials;
  const Element* weights;
  const Element* x;
  const float* angles;
  Element* out;
  int weight_stride;
  int x_stride;
  int heads;
  int groups;
};

constexpr int WARPS = 8, THREADS = 32 * WARPS, ROWS = 32;
constexpr int INPUTS = ABSORBS ? NOPE_DIM : LATENT_DIM, OUTPUTS = ABSORBS ? LATENT_DIM : OUTPUT_DIM;
constexpr int CHUNK = ABSORBS ? 128 : 64, CHUNKS = ceil_div(OUTPUTS, CHUNK), TILES = CHUNK / 16, PADDED = ceil_div(INPUTS, 32) * 32;
constexpr int WEIGHT_ROWS = ABSORBS ? PADDED : CHUNK, WEIGHT_COLUMNS = ABSORBS ? CHUNK : PADDED;

struct Shared {
  alignas(16) Element weights[WEIGHT_ROWS][WEIGHT_COLUMNS + 8], x[ROWS][PADDED + 8];
  Absorbed rows[ROWS];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ void await_inputs() {
  await_previous_kernel();
  if (ABSORBS) release_next_kernel();
}

__device__ void stage_weights(const Args& args, Shared& shared, int head, int first_output) {
  const int first_row = ABSORBS ? 0 : NOPE_DIM + first_output, first_column = ABSORBS ? first_output : 0;
  const Element* own = args.weights + int64_t(head) * (NOPE_DIM + OUTPUT_DIM) * args.weight_stride;
  for (int i = threadIdx.x; i < WEIGHT_ROWS * WEIGHT_COLUMNS / 8; i += THREADS) {
    const int row = i / (WEIGHT_COLUMNS / 8), column = i % (WEIGHT_COLUMNS / 8) * 8;
    const bool inside = first_row + row < NOPE_DIM + (ABSORBS ? 0 : OUTPUT_DIM) && first_column + column < LATENT_DIM;
    copy_16(shared.weights[row] + column, own + (inside ? (first_row + row) * args.weight_stride + first_column + column : 0), inside);
  }
}

__device__ const Element* query_of(const Args& args, const Absorbed& row, int head) {
  return args.x + int64_t(row.token) * args.x_stride + head * (ROPE_DIM + NOPE_DIM);
}

__device__ Element* output_of(const Args& args, const Absorbed& row, int64_t index, int head) {
  return args.out + ((ABSORBS ? index : row.token) * args.heads + head) * (ABSORBS ? LATENT_DIM + ROPE_DIM : OUTPUT_DIM);
}

__device__ void stage_inputs(const Args& args, Shared& shared, int head, int64_t first, int count) {
  for (int i = threadIdx.x; i < count * PADDED / 8; i += THREADS) {
    const int row = i / (PADDED / 8), column = i % (PADDED / 8) * 8;
    const bool inside = column < INPUTS;
    if (MERGES) {
      (inside ? merge_splits<LATENT_DIM>(args.partials, shared.rows[row], head, column) : Elements<8>{}).store(shared.x[row] + column);
    } else {
      const Element* from = ABSORBS ? query_of(args, shared.rows[row], head) + ROPE_DIM : args.x + ((first + row) * args.heads + head) * LATENT_DIM;
      copy_16(shared.x[row] + column, from + (inside ? column : 0), inside);
    }
  }
  await_copies();
}

// Outputs are the rows of each mma, and tokens its columns. Columns past `count` are stale, and are not stored.
__device__ void multiply(const Args& args, Shared& shared, int head, int first_output, int first, int count) {
  const int warp = warp_id(), lane = lane_id(), tile = warp % TILES * 16;
  for (int octet = warp / TILES * 8; octet < count; octet += WARPS / TILES * 8) {
    float sums[2][4] = {};
#pragma unroll 4
    for (int k = 0; k < PADDED; k += 32) {
      uint32_t a[4], b[4];
      load_matrices(b, shared.x[octet + lane % 8] + k + lane / 8 * 8);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        if (ABSORBS) load_matrices_transposed(a, shared.weights[k + 16 * half + lane % 8 + lane / 16 * 8] + tile + lane / 8 % 2 * 8);
        else load_matrices(a, shared.weights[tile + lane % 16] + k + 16 * half + lane / 16 * 8);
        mma(sums[half], a, b[2 * half], b[2 * half + 1]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Elements<2> pair{{transpose_matrix(pack(sums[0][2 * half] + sums[1][2 * half], sums[0][2 * half + 1] + sums[1][2 * half + 1]))}};
      const int row = octet + lane / 4, column = first_output + tile + 8 * half + lane % 4 * 2;
      if (row < count && column < OUTPUTS) pair.store(output_of(args, shared.rows[row], first + row, head) + column);
    }
  }
}

__device__ void rotate(const Args& args, const Shared& shared, int head, int first, int count) {
  Head<ROPE_DIM> rotated[ROWS / WARPS];
#pragma unroll
  for (int i = 0; i < ROWS / WARPS; i++) {
    const Absorbed& row = shared.rows[min(warp_id() + i * WARPS, count - 1)];
    rotated[i] = {query_of(args, row, head), false, nullptr, 0, args.angles + int64_t(row.angle_row) * ROPE_DIM, ROPE_DIM};
  }
#pragma unroll
  for (int i = 0; i < ROWS / WARPS; i++)
    if (const int row = warp_id() + i * WARPS; row < count) rotated[i].store(output_of(args, shared.rows[row], first + row, head) + LATENT_DIM);
}

// Its 64 registers leave room for latent_attention's.
KERNEL(project_heads, THREADS, 4) {
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());
  if (!ABSORBS) release_next_kernel();
  constexpr int PARTS = CHUNKS + ABSORBS;  // One more rotates.
  const int rows = args.work.counts[ABSORBED_COUNT];
  for (int item = blockIdx.x; item < args.groups * args.heads * PARTS; item += gridDim.x) {
    const int chunk = item % PARTS, head = item / PARTS % args.heads, start = item / PARTS / args.heads * ROWS;
    for (int first = start; first < rows; first += args.groups * ROWS) {
      const int count = min(ROWS, rows - first);
      __syncthreads();
      if (first == start && chunk < CHUNKS) stage_weights(args, shared, head, chunk * CHUNK);
      if (threadIdx.x < count) shared.rows[threadIdx.x] = args.work.absorbed[first + threadIdx.x];
      __syncthreads();
      await_inputs();
      if (ABSORBS && chunk == CHUNKS) {
        rotate(args, shared, head, first, count);
        continue;
      }
      stage_inputs(args, shared, head, first, count);
      __syncthreads();
      multiply(args, shared, head, chunk * CHUNK, first, count);
    }
  }
  await_inputs();
}
