// A library loads only if all that it imports exists. So each function of NVIDIA's libcudart gets a weak
// definition that fails, and those in cudart.c take precedence.
int refuse(const char* function);

#define FUNCTION(name) \
  __attribute__((weak)) int name(void) { return refuse(#name); }
#include "cudart_functions.inc"
