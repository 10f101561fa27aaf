// torch's own DLPack exchange API, changed only to say that its host tensors are on a GPU, and on what
// stream.
#include "dlpack.h"

static dl_exchange_api torch_api, wrapped_api;
void* current_stream;

static int view(void* array, dl_tensor* tensor) {
  const int status = torch_api.view(array, tensor);
  tensor->device_type = DL_CUDA;
  return status;
}

static int get_stream(int32_t device_type, int32_t device_id, void** stream) {
  *stream = current_stream;
  return device_type != DL_CUDA || device_id != 0;
}

const dl_exchange_api* wrap(const dl_exchange_api* api) {
  torch_api = wrapped_api = *api;
  wrapped_api.view = view;
  wrapped_api.current_stream = get_stream;
  return &wrapped_api;
}
