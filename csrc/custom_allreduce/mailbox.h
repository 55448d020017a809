// The memory that each rank opens to its peers. They only write to it, and it only reads from it.
#pragma once

#include "../common/abi.h"
#include "../common/peers.h"

constexpr int kMaxRanks = 8;
constexpr int kMaxWorkgroups = 32;
constexpr int kRoundChunks = 16384;  // from all ranks together, for one workgroup

// A workgroup talks only to its namesakes on the other ranks, in rounds: write, meet, read.
// Rounds alternate between two trays. A peer writes round r + 2 only after this rank has come to
// the meeting of round r + 1, by when it has read round r. So no tray is reused too early.
struct alignas(256) Desk {
  uint32_t arrived[kMaxRanks];  // the last round of each rank. They only grow, and wrap around.
  uint32_t round;               // this rank's own, between launches
  uint32_t broken;              // a wait timed out, so the ranks are out of step for good
  alignas(256) Chunk trays[2][kRoundChunks];
};

struct Mailbox {
  Desk desks[kMaxWorkgroups];
};
