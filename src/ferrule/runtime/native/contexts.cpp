// CUDA contexts, which an application may destroy at any time, and the pinned memory of each.
#include <stdlib.h>

#include "driver.h"

namespace fr {

// Slots are reused in rotation, so that a kernel which outlives its plugin seldom hits a live one.
struct GpuContext::SlotPage {
  static constexpr int size = 512;
  FaultSlot* slots;
  bool is_taken[size];
  int cursor;
  SlotPage* next;
};

namespace {

using SlotPage = GpuContext::SlotPage;

// A forked child never takes it, because it cannot use CUDA.
pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
// The first list is read without the lock. The second keeps the dead, to which others still point.
GpuContext *living, *buried;

GpuContext* follow(GpuContext*& link) { return __atomic_load_n(&link, __ATOMIC_ACQUIRE); }

GpuContext* find_context(uint64_t id) {
  GpuContext* context = follow(living);
  while (context && context->id != id) context = follow(context->next);
  return context;
}

// No other allocation ever has the same id, even at the same address.
bool read_buffer_id(const void* data, uint64_t* id) {
  int buffer_id = 7;
  void* place = &(*id = 0);
  return !driver.pointer_attributes(1, &buffer_id, &place, data);
}

void free_pages(GpuContext& context, bool is_alive) {
  while (SlotPage* page = context.pages) {
    context.pages = page->next;
    if (is_alive) driver.release_host((void*)page->slots);
    free(page);
  }
}

void bury_the_dead() {
  for (GpuContext** link = &living; GpuContext* context = *link;) {
    if (context->is_alive()) {
      link = &context->next;
      continue;
    }
    free_pages(*context, false);
    __atomic_store_n(link, context->next, __ATOMIC_RELEASE);
    context->next_buried = buried;
    buried = context;
  }
}

int make_page(SlotPage** page) {
  bury_the_dead();  // The new page may lie where one of theirs did.
  constexpr int portable_and_mapped = 3;
  void* pinned;
  FR_TRY(checked(driver.allocate_host(&pinned, SlotPage::size * 8, portable_and_mapped),
                 "allocating pinned memory"));
  if (!(*page = (SlotPage*)calloc(1, sizeof(SlotPage)))) {
    driver.release_host(pinned);
    return fail(FERRULE_OUT_OF_MEMORY, "out of memory");
  }
  (*page)->slots = (FaultSlot*)pinned;
  return FERRULE_OK;
}

// When a library is closed. At exit, other threads may still point to the records.
__attribute__((destructor)) void release_pages() {
  for (GpuContext* context = living; context; context = context->next) {
    free_pages(*context, context->is_alive());
    __atomic_store_n(&context->is_dead, true, __ATOMIC_RELAXED);
  }
}

}  // namespace

bool GpuContext::is_alive() {
  if (__atomic_load_n(&is_dead, __ATOMIC_RELAXED) || !driver_is_usable()) return false;
  // To ask about a destroyed handle is undefined, so its pinned page is asked about first.
  Handle current = nullptr;
  driver.current_context(&current);
  uint64_t found;
  const bool has_lost_page =
      current != handle && read_buffer_id((const void*)direct_fault, &found) && found != page_id;
  if (!has_lost_page && !driver.context_id(handle, &found) && found == id) return true;
  __atomic_store_n(&is_dead, true, __ATOMIC_RELAXED);
  return false;
}

GpuContext* known_context() {
  uint64_t id;
  return follow(living) && !driver.context_id(nullptr, &id) ? find_context(id) : nullptr;
}

int DeviceScope::context(GpuContext** found) const {
  *found = nullptr;
  if (status || !gpu || (*found = find_context(context_id))) return status;
  OutsideCapture relaxed(*this);
  Lock lock(mutex);
  if ((*found = find_context(context_id))) return FERRULE_OK;
  auto* made = (GpuContext*)calloc(1, sizeof(GpuContext));
  if (!made) return fail(FERRULE_OUT_OF_MEMORY, "out of memory");
  if (int failure = make_page(&made->pages)) return free(made), failure;
  made->id = context_id;
  made->gpu = gpu;
  driver.current_context(&made->handle);
  made->pages->is_taken[0] = true;
  *(made->direct_fault = made->pages->slots) = nullptr;
  read_buffer_id((const void*)made->direct_fault, &made->page_id);
  made->next = living;
  __atomic_store_n(&living, *found = made, __ATOMIC_RELEASE);
  return FERRULE_OK;
}

int acquire_fault_slot(FaultSlot** slot) {
  GpuContext* context = known_context();
  if (!context) return fail(FERRULE_DEVICE_FAILED, "no CUDA context is current");
  Lock lock(mutex);
  for (SlotPage** link = &context->pages;; link = &(*link)->next) {
    if (!*link) FR_TRY(make_page(link));
    SlotPage& page = **link;
    for (int tried = 0; tried < page.size; ++tried) {
      int index = page.cursor = (page.cursor + 1) % page.size;
      if (page.is_taken[index]) continue;
      page.is_taken[index] = true;
      *(*slot = page.slots + index) = nullptr;
      return FERRULE_OK;
    }
  }
}

void release_fault_slot(FaultSlot* slot) {
  if (!slot || !driver_is_usable()) return;
  Lock lock(mutex);
  for (GpuContext* context = living; context; context = context->next)
    for (SlotPage* page = context->pages; page; page = page->next)
      if (slot >= page->slots && slot < page->slots + page->size)
        page->is_taken[slot - page->slots] = false;
}

int take_fault(FaultSlot* slot) {
  // A forked child does not inherit pinned memory.
  if (!slot || !driver_is_usable() || !*slot) return FERRULE_OK;
  const FerruleFault* fault = __atomic_exchange_n(slot, nullptr, __ATOMIC_ACQ_REL);
  return fault ? fail(fault->status, "%s", fault->text) : FERRULE_OK;
}

}  // namespace fr
