// Calls a handler as XLA's CUDA platform would, by jaxlib's own header, and holds xla_types.h to that header.
#include <stdbool.h>

#include "xla/ffi/api/c_api.h"
#include "xla_types.h"

#define SAME(ours, field, theirs, other) \
  _Static_assert(offsetof(ours, field) == offsetof(theirs, other), #field)
SAME(xla_version, minor, XLA_FFI_Api_Version, minor_version);
SAME(xla_metadata, version, XLA_FFI_Metadata, api_version);
SAME(xla_metadata, traits, XLA_FFI_Metadata, traits);
SAME(xla_extension, kind, XLA_FFI_Extension_Base, type);
SAME(xla_extension, metadata, XLA_FFI_Metadata_Extension, metadata);
SAME(xla_error_request, code, XLA_FFI_Error_Create_Args, errc);
SAME(xla_stream_request, stream, XLA_FFI_Stream_Get_Args, stream);
SAME(xla_api, make_error, XLA_FFI_Api, XLA_FFI_Error_Create);
SAME(xla_api, get_stream, XLA_FFI_Api, XLA_FFI_Stream_Get);
SAME(xla_buffer, data, XLA_FFI_Buffer, data);
SAME(xla_string, length, XLA_FFI_ByteSpan, len);
SAME(xla_frame, operands.items, XLA_FFI_CallFrame, args.args);
SAME(xla_frame, results.items, XLA_FFI_CallFrame, rets.rets);
SAME(xla_frame, attributes.values, XLA_FFI_CallFrame, attrs.attrs);
_Static_assert(XLA_METADATA == (int)XLA_FFI_Extension_Metadata && XLA_STRING == (int)XLA_FFI_AttrType_STRING,
               "");
_Static_assert(XLA_FAILED_PRECONDITION == (int)XLA_FFI_Error_Code_FAILED_PRECONDITION, "");
_Static_assert(XLA_COMMAND_BUFFER_COMPATIBLE == (int)XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE, "");

static XLA_FFI_Error* make_error(XLA_FFI_Error_Create_Args* request) {
  return (XLA_FFI_Error*)__builtin_strdup(request->message);
}

static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* request) {
  if (request->struct_size < XLA_FFI_Stream_Get_Args_STRUCT_SIZE) return (XLA_FFI_Error*)"too small";
  request->stream = request->ctx;
  return NULL;
}

// Of two operands and a result. Gives the error's text, or null.
const char* call(XLA_FFI_Handler* handler, const char* archive, size_t bytes, void** addresses,
                 void* stream) {
  XLA_FFI_Buffer x = {.data = addresses[0]}, weight = {.data = addresses[1]}, out = {.data = addresses[2]};
  XLA_FFI_CallFrame frame = {
      .api = &(XLA_FFI_Api){.XLA_FFI_Error_Create = make_error, .XLA_FFI_Stream_Get = get_stream},
      .ctx = stream,
      .stage = XLA_FFI_ExecutionStage_EXECUTE,
      .args = {.size = 2, .args = (void*[]){&x, &weight}},
      .rets = {.size = 1, .rets = (void*[]){&out}},
      .attrs = {.size = 1,
                .types = &(XLA_FFI_AttrType){XLA_FFI_AttrType_STRING},
                .attrs = (void*[]){&(XLA_FFI_ByteSpan){archive, bytes}}},
  };
  return (const char*)handler(&frame);
}
