// What a call of an archive gives. The header of every export has these lines, and a program may have
// several.
#ifndef TILEWRIGHT_STATUS
#define TILEWRIGHT_STATUS
typedef enum {
  TW_OK = 0,
  TW_BAD_SIZE = 1,       // the token count is out of range, or the workspace is too small
  TW_BAD_POINTER = 2,    // one is null or misaligned, or a written array overlaps another
  TW_WRONG_GPU = 3,      // the stream's GPU is not of the kind that the plans were made for
  TW_DRIVER_FAILED = 4,  // it is missing or too old, or it refused a call
} tw_status;
#endif
