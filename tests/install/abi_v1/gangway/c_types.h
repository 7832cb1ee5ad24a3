// What Gangway's C interfaces have in common.
#ifndef GANGWAY_C_TYPES_H_
#define GANGWAY_C_TYPES_H_

#include <stddef.h>
#include <stdint.h>

#define GW_EXPORT __attribute__((visibility("default")))

// The canonical status codes, numbered as in absl::StatusCode and TF_Code.
typedef int32_t gw_code;
enum {
  GW_OK = 0,
  GW_CANCELLED = 1,
  GW_UNKNOWN = 2,
  GW_INVALID_ARGUMENT = 3,
  GW_DEADLINE_EXCEEDED = 4,
  GW_NOT_FOUND = 5,
  GW_ALREADY_EXISTS = 6,
  GW_PERMISSION_DENIED = 7,
  GW_RESOURCE_EXHAUSTED = 8,
  GW_FAILED_PRECONDITION = 9,
  GW_ABORTED = 10,
  GW_OUT_OF_RANGE = 11,
  GW_UNIMPLEMENTED = 12,
  GW_INTERNAL = 13,
  GW_UNAVAILABLE = 14,
  GW_DATA_LOSS = 15,
  GW_UNAUTHENTICATED = 16,
};

// Borrowed bytes of any value, with no terminator.
typedef struct gw_bytes {
  const char* data;
  size_t size;
} gw_bytes;

#endif  // GANGWAY_C_TYPES_H_
