// The layout of the part of XLA's FFI that the handlers use, so that the build needs no JAX.
// It is the same in every version from 0.1 to kNewestMinorVersion.
#pragma once

#include <cstddef>
#include <cstdint>

namespace sparsemla::xla::abi {

inline constexpr int kMajorVersion = 0;
inline constexpr int kNewestMinorVersion = 4;

inline constexpr int kMetadataQuery = 1;     // A kind of Extension.
inline constexpr int kArrayAttribute = 1;    // A kind of entry in Attributes.
inline constexpr int kInt64 = 5;             // An element type.
inline constexpr uint32_t kCapturable = 1;   // A trait: XLA may replay the handler's work from a CUDA graph.
inline constexpr int kInvalidArgument = 3;   // An error code.
inline constexpr int kInternalFailure = 13;  // Another.

struct Error;
struct Context;

struct Extension {
  size_t size;
  int kind;
  const Extension* next;
};

// How most structs start. `size` is that of the whole struct.
struct Header {
  size_t size;
  const Extension* extension = nullptr;
};

struct Version {
  Header header;
  int major;
  int minor;
};

// Newer versions add fields, which XLA presets for a handler without state.
struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
};

struct MetadataQuery {
  Extension extension;
  Metadata* answer;
};

struct ErrorRequest {
  Header header{sizeof(ErrorRequest)};
  const char* message;
  int code;
};

template <class Answer>
struct Question {
  Header header{sizeof(Question)};
  Context* context;
  Answer answer{};
};

struct Api {
  using Unused = void (*)();

  Header header;
  Version version;
  const void* internals;
  Error* (*make_error)(ErrorRequest*);
  Unused before_stream[3];
  Error* (*stream)(Question<void*>*);
  Unused before_device_index[12];
  Error* (*device_index)(Question<int32_t>*);
};

struct Buffer {
  Header header;
  int element_type;
  void* data;
  int64_t rank;
  const int64_t* shape;
};

struct Buffers {
  Header header;
  int64_t count;
  const int* kinds;
  const Buffer* const* entries;
};

struct Array {
  int element_type;
  size_t count;
  const void* data;
};

struct Attributes {
  Header header;
  int64_t count;
  const int* kinds;
  const void* names;
  const void* const* entries;
};

struct Frame {
  Header header;
  const Api* api;
  Context* context;
  int stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

// Returns null on success.
using Handler = Error*(const Frame*);

}  // namespace sparsemla::xla::abi
