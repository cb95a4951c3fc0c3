// Sees every access that a kernel makes, and writes the report that activity.py reads. Under `counting`, it looks
// for no races and sets no limits, and hands what it sees to counts.h.
//
// The kernel is built with -fsanitize=thread, which puts a call before each load and store. Those calls end here and
// not in the thread sanitizer, which knows nothing of blocks, warps and barriers.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "counts.h"
#include "sites.h"
#include "threads.h"
#include "watcher.h"

namespace emulator {
namespace {

constexpr int COUNTED_VISITS = 64;  // the turns of a loop whose sectors are counted
constexpr long MARGIN = 1l << 35;  // unmapped on each side of a tensor, so that any 32-bit index is known as its own
constexpr long MOST_STEPS = 500'000, MOST_WAITS = 300, MOST_CALLS = 100;  // by one thread, before it is endless

struct Touch {
  long block = -1;  // -1 where there has been none
  int thread, site, barriers, warp_waits;
  bool write, atomic;
};

// `store` is the last write that was not atomic. Later atomics do not race with each other, but each can with it.
struct Byte { Touch write, store, read, other_read; };

struct Array {
  std::string name;  // of a static shared one
  char* data;
  long bytes, item_bytes, margin;
  bool shared;
  std::vector<Byte> history;  // empty when counting
  long read_bytes = 0, written_bytes = 0, wide_bytes = 0, atomics = 0, sectors = 0, fewest_sectors = 0;
  long most_by_thread = 0, most_by_block = 0, by_this_block = 0;  // accesses
  uint8_t vector_bytes = 0;  // where the kernel takes members of it, as in `x[i].y`
  long worst_waste = 0;
  int worst_site = 0;
  std::vector<long> worst_offsets;
};

struct Thread {
  int site = 0;  // the chain of calls that it is in
  long calls = 0, steps = 0, warp_waits = 0, warp_waits_in_all = 0;
  void* last_step = nullptr;
  std::map<int, int> visits, accesses;  // by site, and by array
};

// What a warp's lanes ask for when each comes to one instruction for the nth time.
struct Visit { std::vector<long> offsets; long bytes; };

struct Watch : Watcher {
  std::vector<Array> arrays;
  std::vector<Thread> threads;
  Sites sites;
  std::optional<Counts> counts;
  std::map<std::tuple<int, int, int, int>, Visit> requests;    // by array, warp, site and visit
  std::map<std::string, std::string> doubts;                   // the first of each kind
  long block = 0, most_barriers = 0, most_warp_waits = 0;
  int running = -1, barriers = 0, at_barrier = 0;
  Touch first_at_barrier;
  struct { int array = -1; long offset; std::string value; Touch earlier, later; } overwrite;

  Watch() {
    if (const char* own_folder = getenv("PERFKIT_COUNTING")) counts.emplace(sites, own_folder);
  }

  char* allocate(size_t bytes, bool shared) override {
    void* span = mmap(nullptr, 2 * MARGIN + bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    char* data = static_cast<char*>(span) + MARGIN;
    if (span == MAP_FAILED || mprotect(data, bytes, PROT_READ | PROT_WRITE)) fail("out of address space");
    arrays.push_back({"", data, long(bytes), 1, MARGIN, shared, std::vector<Byte>(counts ? 0 : bytes)});
    return data;
  }

  void declare_shared(const char* name, char* data, size_t bytes, size_t item_bytes) override {
    if (!counts) arrays.push_back({name, data, long(bytes), long(item_bytes), 0, true, std::vector<Byte>(bytes)});
  }

  void begin_block(uint64_t index, int count) override {
    block = index, barriers = 0, first_at_barrier = {};
    threads.assign(count, {});
    if (counts) return counts->begin_block(count);
    for (Array& array : arrays) {
      array.by_this_block = 0;
      if (array.shared) array.history.assign(array.bytes, {});
    }
  }

  void enter(int thread) override { running = thread; }

  void end_thread() override {
    if (counts) counts->stop(running, true);
  }

  void begin_atomic(const void* address) override {
    if (!counts) return;
    int number = array_at(address);
    counts->atomic(running, threads[running].site, address, number >= 0 && arrays[number].shared);
  }

  void take_member(const void* item, size_t alignment) override {
    if (int number = array_at(item); number >= 0) arrays[number].vector_bytes = std::min<size_t>(alignment, 16);
  }

  void reach_barrier() override {
    if (counts) return counts->stop(running, false);
    Touch here = touch(threads[running].site);
    if (barriers > MOST_WAITS) stop("endless", -1, 0, here);
    at_barrier++;
    if (first_at_barrier.block < 0) first_at_barrier = here;
    if (first_at_barrier.site != here.site) stop("two barriers", -1, 0, here, first_at_barrier);
  }

  void pass_barrier() override {
    if (counts) return counts->pass_barrier();
    if (at_barrier < int(threads.size())) stop("skipped barrier", -1, at_barrier, first_at_barrier);
    at_barrier = 0;
    most_barriers = std::max<long>(most_barriers, ++barriers);
    first_at_barrier = {};
    for (Thread& thread : threads) thread.warp_waits = 0;
  }

  void join_warp() override {
    if (counts) return;
    Thread& thread = threads[running];
    thread.warp_waits++;
    most_warp_waits = std::max(most_warp_waits, ++thread.warp_waits_in_all);
    if (most_warp_waits > MOST_WAITS) stop("endless", -1, 0, touch(thread.site));
  }

  void take_from_absent_lane() override { doubt("absent lane", -1, 0, touch(threads[running].site)); }

  void end_block() override {
    for (auto& [key, request] : requests) {
      Array& array = arrays[std::get<0>(key)];
      std::vector<long> places = request.offsets;
      std::sort(places.begin(), places.end());
      long distinct = std::unique(places.begin(), places.end()) - places.begin(), sectors = 0;
      for (long i = 0; i < distinct; i++) sectors += !i || places[i] / SECTOR != places[i - 1] / SECTOR;
      long fewest = std::min(sectors, (distinct * request.bytes + SECTOR - 1) / SECTOR);
      array.sectors += sectors, array.fewest_sectors += fewest;
      if (sectors - fewest <= array.worst_waste) continue;
      array.worst_waste = sectors - fewest, array.worst_site = std::get<2>(key), array.worst_offsets = request.offsets;
    }
    requests.clear();
    running = -1;
  }

  void end_launch() override {
    if (!counts) return report("null");
    FILE* file = fopen(getenv("PERFKIT_REPORT"), "w");
    counts->report(file);
    fclose(file);
  }

  // ---- What the kernel does

  int site_here(void* pc) { return sites.number(threads[running].site, pc); }

  // The array that an address is in or is near, or -1.
  int array_at(const void* address) const {
    for (const Array& array : arrays) {
      long offset = static_cast<const char*>(address) - array.data;
      if (offset >= -array.margin && offset < array.bytes + array.margin) return &array - arrays.data();
    }
    return -1;
  }

  Touch touch(int site, bool write = false) {
    return {block, running, site, barriers, int(threads[running].warp_waits), write, atomics_open > 0};
  }

  void step(void* pc) {
    Thread& thread = threads[running];
    thread.last_step = pc;
    if (counts) return counts->step(running, site_here(pc));
    if (++thread.steps > MOST_STEPS) stop_here("endless");
  }

  void call(void* from) {
    settle_overwrite();
    Thread& thread = threads[running];
    thread.site = site_here(from);
    if (++thread.calls > MOST_CALLS && !counts) stop("endless", -1, 0, touch(thread.site));
  }

  void leave() {
    settle_overwrite();
    Thread& thread = threads[running];
    thread.site = sites.caller(thread.site), thread.calls--;
  }

  void access(const void* address, long bytes, bool write, bool whole, void* pc) {
    if (write) settle_overwrite();
    int number = array_at(address);
    if (number < 0) return;
    Array& array = arrays[number];
    long offset = static_cast<const char*>(address) - array.data;
    Touch now = touch(site_here(pc), write);
    if (offset < 0 || offset + bytes > array.bytes)
      stop("out of range", number, offset < 0 ? offset : std::max(offset, array.bytes), now);
    if (!counts) {
      look_for_races(number, offset, bytes, now);
      count(number, offset, bytes, now);
    } else if (!now.atomic) {
      Event::Kind kind = array.shared ? Event::SHARED : Event::GLOBAL;
      counts->access(running, {uintptr_t(address), now.site, kind, 0, array.vector_bytes, write, false}, bytes, whole);
    }
  }

  static bool unordered(const Touch& earlier, const Touch& now) {
    if (earlier.block < 0 || (earlier.atomic && now.atomic)) return false;
    if (earlier.block != now.block) return !fenced;
    bool warp_waited = earlier.thread / 32 == now.thread / 32 && now.warp_waits > earlier.warp_waits;
    return earlier.thread != now.thread && earlier.barriers == now.barriers && !warp_waited;
  }

  void look_for_races(int number, long offset, long bytes, const Touch& now) {
    Array& array = arrays[number];
    for (long at = offset; at < offset + bytes; at++) {
      Byte& byte = array.history[at];
      if (now.write) {
        for (const Touch* read : {&byte.read, &byte.other_read})
          if (unordered(*read, now)) stop("race", number, at, now, *read);
        if (now.atomic && unordered(byte.store, now)) stop("race", number, at, now, byte.store);
        if (unordered(byte.write, now)) {
          if (overwrite.array < 0) overwrite = {number, at, "", byte.write, now};
          if (overwrite.offset + long(overwrite.value.size()) == at) overwrite.value += array.data[at];
        }
        byte.write = now;
        if (!now.atomic) byte.store = now;
      } else {
        if (unordered(byte.write, now)) stop("race", number, at, now, byte.write);
        if (array.shared && byte.write.block < 0) doubt("unset", number, at, now);
        if (byte.read.thread != now.thread || byte.read.block != now.block) byte.other_read = byte.read;
        byte.read = now;
      }
    }
  }

  // Two threads may write one place if they write the same value, and that is known only after the store.
  void settle_overwrite() {
    if (overwrite.array < 0) return;
    if (memcmp(arrays[overwrite.array].data + overwrite.offset, overwrite.value.data(), overwrite.value.size()))
      stop("race", overwrite.array, overwrite.offset, overwrite.later, overwrite.earlier);
    overwrite.array = -1;
  }

  void count(int number, long offset, long bytes, const Touch& now) {
    Array& array = arrays[number];
    Thread& thread = threads[running];
    array.atomics += now.atomic && now.write;
    if (now.atomic) return;
    (now.write ? array.written_bytes : array.read_bytes) += bytes;
    array.wide_bytes += bytes >= 16 ? bytes : 0;
    array.most_by_thread = std::max<long>(array.most_by_thread, ++thread.accesses[number]);
    array.most_by_block = std::max(array.most_by_block, ++array.by_this_block);
    int visit = thread.visits[now.site]++;
    if (array.shared || visit >= COUNTED_VISITS) return;
    Visit& request = requests[{number, running / 32, now.site, visit}];
    request.offsets.push_back(offset), request.bytes = bytes;
  }

  // ---- The report

  // The innermost line of the chain that is in the kernel's own source and not in a header, or 0. A source that is no
  // file is in the folder that messages.py calls NO_FOLDER.
  int line(int site) {
    for (auto& [file, line] : sites.frames(site))
      if (file.find("/perfkit-source/") == 0 || (file.size() > 3 && file.substr(file.size() - 3) == ".cu")) return line;
    return 0;
  }

  static std::string fields(std::initializer_list<std::pair<const char*, long>> numbers) {
    std::string text;
    for (auto [name, number] : numbers) text += (text.empty() ? "\"" : ",\"") + (name + ("\":" + std::to_string(number)));
    return text;
  }

  std::string json(const Touch& t) {
    if (t.block < 0) return "null";
    auto numbers = fields({{"block", t.block}, {"thread", t.thread}, {"line", line(t.site)}, {"write", t.write},
                           {"atomic", t.atomic}});
    return "{" + numbers + "}";
  }

  std::string json(const std::string& kind, int array, long offset, const Touch& by, const Touch& other) {
    return "{\"kind\":\"" + kind + "\"," + fields({{"array", array}, {"offset", offset}}) + ",\"by\":" + json(by) +
           ",\"other\":" + json(other) + "}";
  }

  std::string json(const Array& a) {
    auto unwritten = [](const Byte& byte) { return byte.write.block < 0; };
    std::string offsets;
    for (long offset : a.worst_offsets) offsets += (offsets.empty() ? "" : ",") + std::to_string(offset);
    return "{\"name\":\"" + a.name + "\",\"worst_offsets\":[" + offsets + "]," +
           fields({{"bytes", a.bytes}, {"item_bytes", a.item_bytes}, {"shared", a.shared},
                   {"read_bytes", a.read_bytes}, {"written_bytes", a.written_bytes}, {"wide_bytes", a.wide_bytes},
                   {"unwritten_bytes", std::count_if(a.history.begin(), a.history.end(), unwritten)},
                   {"atomics", a.atomics}, {"sectors", a.sectors}, {"fewest_sectors", a.fewest_sectors},
                   {"most_by_thread", a.most_by_thread}, {"most_by_block", a.most_by_block},
                   {"worst_line", line(a.worst_site)}}) + "}";
  }

  void report(const std::string& fault) {
    std::string listed, doubted;
    for (const Array& array : arrays) listed += (listed.empty() ? "" : ",") + json(array);
    for (auto& [kind, text] : doubts) doubted += (doubted.empty() ? "" : ",") + text;
    FILE* file = fopen(getenv("PERFKIT_REPORT"), "w");
    fprintf(file, "{\"fault\":%s,\"doubts\":[%s],\"arrays\":[%s],%s}", fault.c_str(), doubted.c_str(), listed.c_str(),
            fields({{"barriers", most_barriers}, {"warp_waits", most_warp_waits}}).c_str());
    fclose(file);
  }

  // Harmless if the value is never used, so the launch goes on.
  void doubt(const char* kind, int array, long offset, const Touch& by) {
    if (!counts && !doubts.count(kind)) doubts[kind] = json(kind, array, offset, by, {});
  }

  [[noreturn]] void stop(const char* kind, int array, long offset, const Touch& by, const Touch& other = {}) {
    if (!counts) report(json(kind, array, offset, by, other)), fail(kind);
    // No exercise will put the report into words, so this says where, in the form that messages.py reads.
    for (const Frame& frame : sites.frames(by.site)) fprintf(stderr, "frame %s:%d\n", frame.file.c_str(), frame.line);
    fail(array < 0 ? "an access is far out of range" : by.write ? "a write is out of range" : "a read is out of range");
  }

  [[noreturn]] void stop_here(const char* kind) {
    stop(kind, -1, 0, touch(site_here(threads[running].last_step)));
  }
};

Watch& watch() {
  static Watch* only = [] {
    static char stack[1 << 20];
    stack_t spare = {};
    spare.ss_sp = stack, spare.ss_size = sizeof stack;
    sigaltstack(&spare, nullptr);
    struct sigaction action = {};
    action.sa_handler = [](int) { watch().stop_here("wild access"); };
    action.sa_flags = SA_ONSTACK | SA_RESETHAND;
    for (int number : {SIGSEGV, SIGBUS}) sigaction(number, &action, nullptr);
    return new Watch;
  }();
  return *only;
}

}  // namespace

Watcher& watcher() { return watch(); }

}  // namespace emulator

// What the compiler calls. Code outside the kernel's threads, such as a static initializer, is not watched.
#define PK_WATCH(call) if (emulator::watch().running >= 0) emulator::watch().call
#define PK_ACCESS(address, bytes, write, whole) \
  PK_WATCH(access(address, bytes, write, whole, __builtin_return_address(0)))
#define PK_ACCESSES(kind, bytes, whole)                                                       \
  void __tsan_##kind##read##bytes(void* address) { PK_ACCESS(address, bytes, false, whole); } \
  void __tsan_##kind##write##bytes(void* address) { PK_ACCESS(address, bytes, true, whole); }
#define PK_SIZES(kind, whole) \
  PK_ACCESSES(kind, 2, whole) PK_ACCESSES(kind, 4, whole) PK_ACCESSES(kind, 8, whole) PK_ACCESSES(kind, 16, whole)

#ifdef __clang__  // which copies every struct by memcpy, so one with the size of a vector is taken for one
#define PK_COPIED_WHOLE(bytes) (bytes == 8 || bytes == 16)
#else
#define PK_COPIED_WHOLE(bytes) false
#endif

extern "C" {
PK_ACCESSES(, 1, true) PK_SIZES(, true) PK_SIZES(unaligned_, false)
void __tsan_read_range(void* address, size_t bytes) { PK_ACCESS(address, bytes, false, false); }
void __tsan_write_range(void* address, size_t bytes) { PK_ACCESS(address, bytes, true, false); }
void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  PK_ACCESS(from, bytes, false, PK_COPIED_WHOLE(bytes));
  PK_ACCESS(to, bytes, true, PK_COPIED_WHOLE(bytes));
  return memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  PK_ACCESS(from, bytes, false, PK_COPIED_WHOLE(bytes));
  PK_ACCESS(to, bytes, true, PK_COPIED_WHOLE(bytes));
  return memcpy(to, from, bytes);
}
void* __tsan_memset(void* to, int value, size_t bytes) {
  PK_ACCESS(to, bytes, true, false);
  return memset(to, value, bytes);
}
void __tsan_vptr_update(void*, void*) {}
void __tsan_vptr_read(void*) {}
void __tsan_init() {}
void __tsan_func_entry(void* from) { PK_WATCH(call(from)); }
void __tsan_func_exit() { PK_WATCH(leave()); }
void __sanitizer_cov_trace_pc() { PK_WATCH(step(__builtin_return_address(0))); }
}
