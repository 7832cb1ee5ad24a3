#include "captures.h"

#include <algorithm>

namespace gangway::simulator {

std::shared_ptr<Capture> Captures::Of(const Stream& stream) const {
  for (const auto& capture : active_) {
    if (capture->streams.contains(&stream)) return capture;
  }
  return nullptr;
}

std::shared_ptr<Capture> Captures::ImplicitIn(const Stream& stream) const {
  if (stream.kind != Stream::Kind::kLegacy) return nullptr;
  for (const auto& capture : active_) {
    for (const auto& [other, nodes] : capture->streams) {
      if (other->device == stream.device && other->kind == Stream::Kind::kBlocking) return capture;
    }
  }
  return nullptr;
}

bool Captures::IsActive(const std::shared_ptr<Capture>& capture) const {
  return std::ranges::count(active_, capture) != 0;
}

void Captures::RequireSafe(const std::string& user, CUstreamCaptureMode thread_mode) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const auto& capture : active_) {
    const bool forbids = capture->thread == std::this_thread::get_id()
                             ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                             : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
                                   thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    if (!forbids) continue;
    Break(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
          user + " comes from a thread whose capture mode is not relaxed");
  }
}

void Captures::RequireNotCapturing(const std::string& user, const Stream& stream) {
  if (const auto capture = Of(stream)) {
    Break(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, user + " cannot be captured");
  }
  if (const auto capture = ImplicitIn(stream)) {
    Break(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, user + " uses " + stream.name);
  }
}

void Captures::RequireNoneOn(const std::string& user, int device) {
  for (const auto& capture : active_) {
    if (capture->origin->device != device) continue;
    Break(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, user + " covers the whole device");
  }
}

void Captures::Break(Capture& capture, CUresult error, const std::string& what) {
  capture.invalidated = true;
  reports_.Fail(error, GW_SIM_BROKEN_CAPTURE,
                what + ", and so invalidates the capture of " + capture.origin->name + ".");
}

}  // namespace gangway::simulator
