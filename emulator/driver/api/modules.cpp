// Loading code, into one context (modules) or for all of them (libraries), and its kernels' attributes.
#include <fstream>

#include "driver/driver.h"

using namespace emulator::driver;

namespace {

ImagePtr read_image(const char* path) {
  std::ifstream file(&deref(path), std::ios::binary);
  require(file.is_open(), CUDA_ERROR_FILE_NOT_FOUND, "cannot open ", path);
  std::ostringstream contents;
  contents << file.rdbuf();
  return std::make_shared<Image>(contents.str().c_str());
}

void load_module(CUmodule& handle, const ImagePtr& image) {
  Context& context = current_context();
  image->require_runs_on(context.device->gpu);
  handle = state().modules.add({&context, image});
}

void forget_kernels_of(const ImagePtr& image) {
  const auto belongs = [&](const auto& object) { return object.image == image; };
  state().functions.remove_if(belongs);
  state().kernels.remove_if(belongs);
}

// A kernel as a function on `device` would see it, had that no attributes of its own.
Function on_device(LibraryKernel& kernel, CUdevice ordinal) {
  const Device& device = state().device(ordinal);
  kernel.image->require_runs_on(device.gpu);
  return {&state().contexts[device.primary], kernel.image, kernel.code, &kernel.attributes[ordinal]};
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return api([&] { load_module(deref(module), std::make_shared<Image>(image)); });
}

// The options steer a compiler that the emulator does not have.
CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned, CUjit_option*, void**) {
  return cuModuleLoadData(module, image);
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  return api([&] { load_module(deref(module), read_image(path)); });
}

CUresult cuModuleUnload(CUmodule module) {
  return api([&] {
    forget_kernels_of(state().modules[module].image);
    state().modules.remove(module);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  return api([&] {
    LoadedModule& module = state().modules[handle];
    const Code code = module.image->code(name);
    CUfunction& known = module.functions[name];
    if (!known) known = state().functions.add({module.context, module.image, code});
    deref(function) = known;
  });
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  return api([&] {
    CUlibrary& result = deref(library);
    result = state().libraries.add({std::make_shared<Image>(image)});
  });
}

CUresult cuLibraryLoadFromFile(CUlibrary* library, const char* path, CUjit_option*, void**, unsigned,
                               CUlibraryOption*, void**, unsigned) {
  return api([&] {
    CUlibrary& result = deref(library);
    result = state().libraries.add({read_image(path)});
  });
}

CUresult cuLibraryUnload(CUlibrary library) {
  return api([&] {
    forget_kernels_of(state().libraries[library].image);
    state().libraries.remove(library);
  });
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary handle, const char* name) {
  return api([&] {
    Library& library = state().libraries[handle];
    const Code code = library.image->code(name);
    CUkernel& known = library.kernels[name];
    if (!known) known = state().kernels.add({library.image, code});
    deref(kernel) = known;
  });
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  return api([&] { deref(function) = state().kernels[kernel].function_in(current_context()); });
}

CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel kernel, CUdevice device) {
  return api([&] { deref(value) = on_device(state().kernels[kernel], device).get(attribute); });
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel handle, CUdevice device) {
  return api([&] {
    LibraryKernel& kernel = state().kernels[handle];
    on_device(kernel, device).set(attribute, value);  // refuses what a function would
    kernel.attributes[device][attribute] = value;
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return api([&] { deref(value) = state().functions[function].get(attribute); });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return api([&] { state().functions[function].set(attribute, value); });
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache preference) {
  return api([&] {
    state().functions[function];
    require_value(static_cast<unsigned>(preference) <= CU_FUNC_CACHE_PREFER_EQUAL,
                  "unknown cache preference");
  });
}
