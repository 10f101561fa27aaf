// Tying the lifetime of something of the client's to that of a graph.
#include <climits>

#include "driver/driver.h"

using namespace emulator::driver;

namespace {

void require_count(unsigned count) {
  require_value(count >= 1 && count <= INT_MAX, "the count of references is ", count,
                "; it must be from 1 to 2^31 - 1");
}

std::shared_ptr<UserObject> live_object(CUuserObject handle) {
  const std::shared_ptr<UserObject> object = state().user_objects[handle].object.lock();
  require_value(object != nullptr, "the user object has been destroyed");
  return object;
}

void release(CUuserObject handle, unsigned count) {
  UserObjectReferences& references = state().user_objects[handle];
  require_count(count);
  require_value(count <= references.count, "the caller gives up ", count, " references and has ",
                references.count);
  references.count -= count;
  if (references.count == 0) references.held = nullptr;
}

}  // namespace

CUresult cuUserObjectCreate(CUuserObject* handle, void* argument, CUhostFn destroy, unsigned count,
                            unsigned flags) {
  return api([&] {
    require_value(handle && destroy, "a pointer argument is null");
    require_value(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
                  "the flags must be CU_USER_OBJECT_NO_DESTRUCTOR_SYNC");
    require_count(count);
    const std::shared_ptr<UserObject> object(new UserObject{destroy, argument});
    *handle = state().user_objects.add({object, object, count});
  });
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count) {
  return api([&] { release(handle, count); });
}

CUresult cuGraphRetainUserObject(CUgraph handle, CUuserObject object_handle, unsigned count, unsigned flags) {
  return api([&] {
    Graph& graph = state().graphs[handle];
    const std::shared_ptr<UserObject> object = live_object(object_handle);
    require_value(flags <= CU_GRAPH_USER_OBJECT_MOVE, "unknown flags");
    require_count(count);
    if (flags == CU_GRAPH_USER_OBJECT_MOVE) release(object_handle, count);
    graph.user_objects.push_back(object);
  });
}
