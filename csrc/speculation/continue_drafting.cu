// continue_drafting: after each draft token, decides whether the draft makes another.
//
// A segment's confidence is the chance that all its draft tokens are right, or zero if it has room for no more.
// Drafting goes on while the segments' mean confidence is above the verify step's floor.
// Launch:  one warp, with a lane for each segment.
#include "speculation/rejection.cuh"

struct Args {
  RejectionModel rejection;
  const Segment* segments;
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
    const Segment segment = args.segments[lane_id()];
    confidence = drafted < segment.drafts;
    for (int i = 1; i <= drafted && confidence > 0; i++) confidence *= 1 - rejection_probability(args.rejection, segment.slot, args.lengths[segment.slot] + i);
  }
  const bool goes_on = warp_sum(confidence) > *args.rejection.floor * segment_count;
  if (lane_id() > 0) return;
  *args.goes_on = goes_on;
  if (args.in_graph) set_graph_condition(args.condition, goes_on);
}
