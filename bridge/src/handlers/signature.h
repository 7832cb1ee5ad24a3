// What calls of an op have in common if one kernel would serve them alike.
#ifndef GANGWAY_BRIDGE_SRC_HANDLERS_SIGNATURE_H_
#define GANGWAY_BRIDGE_SRC_HANDLERS_SIGNATURE_H_

#include <string>

#include "invocation.h"

namespace gangway::internal {

// "float32[2,3] strides [1,2] on gpu:0". It leaves out the host, and compact or empty `strides`.
std::string SignatureOf(DType dtype, Dims shape, Dims strides, Device device);

// See Report::Signature.
std::string SignatureOf(const Schema* schema, absl::Span<const Value> args,
                        absl::Span<const Attr> attrs,
                        absl::FunctionRef<std::string(const TensorHandle&)> describe);
// Before the call has run.
std::string SignatureOf(Invocation& invocation);

// A value with no tensor in it, as in a signature.
std::string ToText(const Value& value);

}  // namespace gangway::internal

#endif  // GANGWAY_BRIDGE_SRC_HANDLERS_SIGNATURE_H_
