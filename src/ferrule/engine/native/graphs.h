// CUDA graphs, kept by the layers that they hold and the shapes that those were given.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "runtime/native/driver.h"

namespace fr::engine {

class GraphCache {
 public:
  int64_t captures = 0, replays = 0;

  bool reserve(int shape_words) {
    stride_ = shape_words;
    return (shapes_ = (int64_t*)calloc(size_t(capacity) * stride_ + 1, sizeof(int64_t)));
  }
  ~GraphCache() { free(shapes_); }

  // The GPU must be current.
  void clear() {
    for (Entry& entry : entries_) forget(entry);
  }

  // Puts on `stream` the work that `enqueue(stream)` would: as a graph, once it has recurred.
  // `spare` is an idle stream to capture on, since the default stream cannot be captured.
  template <class Enqueue>
  int launch(int first, int end, const int64_t* shapes, int words, Handle stream, Handle spare,
             Enqueue enqueue) {
    Entry& entry = find(first, end, shapes, words);
    if (++entry.uses == capture_at_use) capture(entry, spare, enqueue);
    if (!entry.graph) return enqueue(stream);
    ++replays;
    return checked(driver.launch_graph(entry.graph, stream), "replaying a graph");
  }

 private:
  static constexpr int capacity = 64;
  // Shapes that depend on data often recur once by chance, which is not worth a capture.
  static constexpr int capture_at_use = 3;

  struct Entry {
    int first, end;
    int64_t uses, last_use;
    Handle graph;
  };

  static void forget(Entry& entry) {
    if (entry.graph) driver.destroy_executable_graph(entry.graph);  // It may still be running.
    entry = {};
  }

  Entry& find(int first, int end, const int64_t* shapes, int words) {
    auto key = [&](Entry& entry) { return shapes_ + (&entry - entries_) * stride_; };
    Entry* oldest = entries_;
    for (Entry& entry : entries_) {
      if (entry.first == first && entry.end == end && !memcmp(key(entry), shapes, words * 8)) {
        entry.last_use = ++clock_;
        return entry;
      }
      if (entry.last_use < oldest->last_use) oldest = &entry;
    }
    forget(*oldest);
    memcpy(key(*oldest), shapes, words * 8);
    return *oldest = {first, end, 0, ++clock_, nullptr};
  }

  // Another vendor's plugin may not allow capture. Its layers then go on being launched singly.
  template <class Enqueue>
  void capture(Entry& entry, Handle spare, Enqueue enqueue) {
    constexpr int relaxed_mode = 2;
    if (driver.begin_capture(spare, relaxed_mode)) return;
    Handle graph = nullptr, executable = nullptr;
    bool failed = enqueue(spare);
    failed |= driver.end_capture(spare, &graph) != 0;
    if (!failed && !driver.instantiate_graph(&executable, graph, 0)) {
      entry.graph = executable;
      ++captures;
    }
    if (graph) driver.destroy_graph(graph);
  }

  Entry entries_[capacity]{};
  int64_t* shapes_ = nullptr;
  int stride_ = 0;
  int64_t clock_ = 0;
};

}  // namespace fr::engine
