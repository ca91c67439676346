// continue_drafting: after each guess of a round, decides whether the draft makes another.
//
// A row's confidence is the chance that all its guesses are right, or zero if it has room for no more. Guessing goes
// on while the rows' mean confidence is above the round's floor.
// Launch:  one warp, with a lane for each row.
#include "speculation/rejection.cuh"

struct Args {
  Doubts doubts;
  const Segment* rows;
  const int* segment_count;
  const int* lengths;
  const int* drafted;
  int* goes_on;
  uint64_t condition;  // Of the loop around this kernel, in a graph.
  int in_graph;
};

KERNEL(continue_drafting, 32, 1) {
  const int segment_count = *args.segment_count, drafted = *args.drafted;
  float confidence = 0;
  if (lane_id() < segment_count) {
    const Segment row = args.rows[lane_id()];
    confidence = drafted < row.guesses;
    for (int i = 1; i <= drafted && confidence > 0; i++) confidence *= 1 - doubt(args.doubts, row.slot, args.lengths[row.slot] + i);
  }
  const bool goes_on = warp_sum(confidence) > *args.doubts.floor * segment_count;
  if (lane_id() > 0) return;
  *args.goes_on = goes_on;
  if (args.in_graph) set_graph_condition(args.condition, goes_on);
}
