// Runs one workgroup at a time, with a fiber for each thread. It begins in the middle of the grid,
// so that what a workgroup wrongly writes in either neighbour's place is not always overwritten.
//
// A wave runs as far as it can before the next starts, and the order flips between workgroups, so
// a missing __syncthreads gives wrong results. LDS starts as NaN.
#include <hip/hip_runtime.h>
#include <sched.h>
#include <setjmp.h>
#include <ucontext.h>
#include <unistd.h>

#include <chrono>
#include <random>
#include <utility>

dim3 threadIdx, blockIdx, blockDim, gridDim;
extern char __start_lds[], __stop_lds[];

// Once a test sets `on`, launches are noted here and not run.
extern "C" {
__attribute__((visibility("default"))) struct {
  int32_t on, count, workgroups, threads;  // of the first
} noted;
}

#if defined(__gfx950__)
// What a cast to __bf16 calls here. v_cvt_pk_bf16_f32 rounds to nearest, and ties to even.
extern "C" __bf16 __truncsfbf2(float x) {
  const uint32_t kept = __float_as_uint(x) >> 16, lost = __float_as_uint(x) & 0xffff;
  const bool up = lost > 0x8000 || (lost == 0x8000 && kept % 2);
  return __builtin_bit_cast(__bf16, (uint16_t)(x != x ? kept | 0x40 : kept + up));
}
#endif

namespace emulator {
namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 64 * 1024, kLdsBytes = 64 * 1024;
constexpr hipError_t kBadLaunch = 9, kStuck = 719;

struct Barrier {
  int expected = 0, arrived = 0, generation = 0;
};

struct Thread {
  ucontext_t start;
  jmp_buf place;  // unlike swapcontext, a jump makes no system call
  const Barrier* waits_at;
  int waits_for;
  bool started, done;
};

struct Wave {
  Barrier barrier;
  Mail mail[2][kWave];  // a lane may post again while others still read
};

Thread threads[kMaxThreads];
Wave waves[kMaxThreads / kWave];
alignas(64) char stacks[kMaxThreads][kStackBytes];
Barrier workgroup;
jmp_buf scheduler;
const std::function<void()>* body;
hipError_t last_error = 0;

void yield() {
  if (!_setjmp(threads[threadIdx.x].place)) _longjmp(scheduler, 1);
}

void resume(Thread& thread) {
  if (_setjmp(scheduler)) return;
  if (std::exchange(thread.started, true)) _longjmp(thread.place, 1);
  setcontext(&thread.start);
}

void release_if_full(Barrier& barrier) {
  if (barrier.arrived == barrier.expected) barrier.arrived = 0, ++barrier.generation;
}

void wait(Barrier& barrier) {
  Thread& self = threads[threadIdx.x];
  self.waits_at = &barrier, self.waits_for = barrier.generation + 1;
  ++barrier.arrived;
  release_if_full(barrier);
  yield();
}

// A thread that has left no longer counts at __syncthreads. Its wave still waits for it in vain.
void thread_main() {
  (*body)();
  threads[threadIdx.x].done = true;
  --workgroup.expected;
  release_if_full(workgroup);
  yield();
}

bool advance_wave(int wave) {
  bool any = false;
  for (bool moved = true; std::exchange(moved, false);) {
    for (int id = wave * kWave; id < (wave + 1) * kWave; ++id) {
      Thread& thread = threads[id];
      const bool waiting = thread.waits_at && thread.waits_at->generation < thread.waits_for;
      if (thread.done || waiting) continue;
      threadIdx.x = id;
      resume(thread);
      any = moved = true;
    }
  }
  return any;
}

bool run_workgroup(int size) {
  memset(__start_lds, 0xff, __stop_lds - __start_lds);
  workgroup = {size};
  for (int id = 0; id < size; ++id) {
    Thread& thread = threads[id];
    thread.waits_at = nullptr, thread.started = thread.done = false;
    getcontext(&thread.start);
    thread.start.uc_stack = {.ss_sp = stacks[id], .ss_size = kStackBytes};
    makecontext(&thread.start, thread_main, 0);
    waves[id / kWave].barrier = {kWave};
  }
  const int count = size / kWave;
  for (bool moved = true; std::exchange(moved, false);) {
    for (int n = 0; n < count; ++n) moved |= advance_wave(blockIdx.x % 2 ? n : count - 1 - n);
  }
  return workgroup.expected == 0;
}

}  // namespace

const Mail* exchange(const void* value, size_t size) {
  Wave& wave = waves[threadIdx.x / kWave];
  Mail* mail = wave.mail[wave.barrier.generation % 2];
  memcpy(&mail[lane()], value, size);
  wait(wave.barrier);
  return mail;
}

char* dynamic_lds;

void run(dim3 grid, dim3 block, int lds_bytes, const std::function<void()>& kernel) {
  if (grid.x == 0 || block.x == 0 || block.x > kMaxThreads || block.x % kWave ||
      lds_bytes > kLdsBytes) {
    last_error = kBadLaunch;
    return;
  }
  if (noted.on) {
    if (!noted.count++) noted.workgroups = grid.x, noted.threads = block.x;
    return;
  }
  body = &kernel, blockDim = block, gridDim = grid;
  for (unsigned nth = 0; nth < grid.x && !last_error; ++nth) {
    blockIdx.x = nth % 2 ? (grid.x + 1) / 2 + nth / 2 : (grid.x - 1) / 2 - nth / 2;
    alignas(64) static char lds[2 * kLdsBytes];
    memset(dynamic_lds = lds, 0xff, lds_bytes + 256);
    if (!run_workgroup(block.x)) last_error = kStuck;
    const auto is_written = [](char byte) { return byte != (char)0xff; };
    if (std::any_of(lds + lds_bytes, lds + lds_bytes + 256, is_written)) last_error = kBadLaunch;
  }
}

}  // namespace emulator

void __syncthreads() { emulator::wait(emulator::workgroup); }

// Now and then a rank falls behind, just before it tells its peers or just before it reads.
void __builtin_amdgcn_fence(int, const char*) {
  static std::minstd_rand random((uintptr_t)&threadIdx >> 12);
  if (threadIdx.x == 0 && random() % 16 == 0) usleep(random() % 1000);
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void __builtin_amdgcn_s_sleep(int) {
  sched_yield();
  emulator::yield();
}

long long wall_clock64() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::microseconds(1);
}

hipError_t hipGetDevice(int* device) { return *device = 0; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  strcpy(properties->gcnArchName, EMULATED_ARCH ":sramecc+:xnack-");
  properties->warpSize = emulator::kWave, properties->multiProcessorCount = EMULATED_UNITS;
  return 0;
}

hipError_t hipGetLastError() { return std::exchange(emulator::last_error, 0); }

const char* hipGetErrorString(hipError_t error) {
  return error == emulator::kStuck ? "lanes of a wave diverged at a shuffle or a matrix instruction"
                                   : "invalid launch";
}
