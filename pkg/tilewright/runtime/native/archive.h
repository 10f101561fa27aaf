// An archive holds plans with their cubins, as archive.py packs them. It has no address in it, so it can be
// compiled into a program or saved in an XLA executable. Every offset, a name's too, counts from its start.
// cffi reads this file too, so it has no preprocessor lines.

enum { TW_MESSAGE_BYTES = 384, TW_ALIGNMENT = 16 };

typedef struct {
  uint32_t name, cubin, shared_bytes;
  unsigned char digest[32];  // of the cubin
} tw_kernel;

// What fills a slot.
typedef struct {
  uint32_t name;
  int32_t argument;  // its place among the call's pointers, or -1 if the operand is left out
  bool written;
  uint64_t bytes;         // that it spans, with the most tokens
  uint64_t pitch, width;  // if it is some columns of a wider array: the bytes of a whole row, and its own
} tw_array;

typedef struct {
  uint64_t index, word;
} tw_change;

// A plan for some token counts from `first` to `last`: a tw_plan, and then the tw_program that says which.
// Neighbours differ in few words, so each is stored as changes to the words of another.
typedef struct {
  int64_t first, last;
  uint64_t workspace_bytes;  // the most that it needs
  tw_table words, changes;
  uint32_t program;  // its offset within the words, or 0 if the plan serves one count
} tw_range;

typedef struct {
  uint32_t name;
  int64_t most_tokens;
  tw_table arrays;  // one for each slot, and always one for the workspace
  tw_table ranges;  // in the order of `first`
} tw_function;

// In its plans, a launch's kernel is an index into `kernels`.
typedef struct {
  uint32_t product;  // the GPU's name
  int major, minor, sms;
  int oldest_driver, first_pdl_driver, last_faulty_driver;  // 13000 for CUDA 13.0
  tw_table kernels, functions;
} tw_archive;

// Each of these gives a tw_status. A failure is explained in `message`, which has TW_MESSAGE_BYTES.

// Of a CUresult.
int tw_checked(int result, const char* action, const char* subject, char* message);

// Loads libcuda.so.1, once.
int tw_start(char* message);

// Checks the stream's GPU, and loads every kernel on it.
int tw_load(const tw_archive* archive, void* stream, char* message);

// Enough for any call with at most that many tokens.
int tw_workspace(const tw_archive* archive, uint32_t function, int64_t tokens, size_t* bytes, char* message);

int tw_call(const tw_archive* archive, uint32_t function, int64_t tokens, const void* const* pointers,
            size_t workspace_bytes, void* stream, char* message);
