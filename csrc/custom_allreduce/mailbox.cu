// Making mailboxes, and opening those of other processes.
#include <stddef.h>

#include "mailbox.h"

struct MailboxArgs {
  Mailbox* mailbox;
  int32_t peer;  // a device
  Link link;
  int32_t ticks_per_millisecond;
  cudaIpcMemHandle_t handle;
};
static_assert(sizeof(cudaIpcMemHandle_t) == 64, "kernels/native/all_reduce.py counts on this");

namespace {

// So that wrap-around comes in the check at the start, and not after a week of serving.
constexpr uint32_t kFirstRound = UINT32_MAX - 19;

// torch would take a failed probe's error for one of its own.
int cleared(int error) { return (void)cudaGetLastError(), error; }

int make(MailboxArgs& a) {
  int device = 0;
  if (const int error = cudaGetDevice(&device)) return error;
  if (const int error = ticks_per_millisecond(device, a.ticks_per_millisecond)) return error;
  if (const int error = allocate_shared((void**)&a.mailbox, sizeof(Mailbox))) return error;
  uint32_t counters[offsetof(Desk, broken) / 4 + 1] = {};
  for (int i = 0; i < (int)offsetof(Desk, broken) / 4; ++i) counters[i] = kFirstRound;
  for (Desk& desk : a.mailbox->desks) {
    if (const int error = cudaMemcpy(&desk, counters, sizeof counters, cudaMemcpyHostToDevice)) {
      return error;
    }
  }
  if (const int error = cudaDeviceSynchronize()) return error;
  return cudaIpcGetMemHandle(&a.handle, a.mailbox);
}

int find_link(MailboxArgs& a) {
  int device = 0, reaches = 0;
  if (const int error = cudaGetDevice(&device)) return error;
  if (a.peer == device) return a.link = kDirect, 0;
  if (const int error = cudaDeviceCanAccessPeer(&reaches, device, a.peer)) return error;
  return a.link = !reaches ? kNoLink : is_direct(device, a.peer) ? kDirect : kReachable, 0;
}

}  // namespace

EXPORT int vllm_rocm_mailbox_make(MailboxArgs* a, cudaStream_t) { return cleared(make(*a)); }
EXPORT int vllm_rocm_mailbox_link(MailboxArgs* a, cudaStream_t) { return cleared(find_link(*a)); }

EXPORT int vllm_rocm_mailbox_open(MailboxArgs* a, cudaStream_t) {
  void** to = (void**)&a->mailbox;
  return cleared(cudaIpcOpenMemHandle(to, a->handle, cudaIpcMemLazyEnablePeerAccess));
}
