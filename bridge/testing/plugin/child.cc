#include "child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <iostream>
#include <mutex>
#include <string>

#include "host_runtime/internal/base/text.h"

namespace gangway::testing {
namespace {

int pipe_to_parent = -1;

// Returns false if the pipe stayed open and silent for too long. A NUL ends each message.
bool ReceiveAll(int pipe, absl::FunctionRef<void(std::string_view)> receive,
                std::chrono::milliseconds patience) {
  std::string pending;
  while (true) {
    pollfd readable = {pipe, POLLIN};
    const int ready = poll(&readable, 1, static_cast<int>(patience.count()));
    if (ready == 0) return false;
    std::array<char, 4096> chunk;
    const ssize_t size = ready > 0 ? read(pipe, chunk.data(), chunk.size()) : -1;
    if (size < 0 && errno == EINTR) continue;
    if (size <= 0) return true;
    pending.append(chunk.data(), size);
    for (size_t end = 0; (end = pending.find('\0')) != std::string::npos;) {
      receive({pending.data(), end});
      pending.erase(0, end + 1);
    }
  }
}

}  // namespace

absl::Status RunInChild(absl::FunctionRef<void()> body,
                        absl::FunctionRef<void(std::string_view)> receive,
                        std::chrono::seconds patience) {
  std::array<int, 2> ends;
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  std::cout.flush();
  std::signal(SIGCHLD, SIG_DFL);  // an inherited SIG_IGN would discard the exit status
  const pid_t child = fork();
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(ends[0]);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    pipe_to_parent = ends[1];
    body();
    std::exit(0);
  }
  const int fork_error = errno;
  close(ends[1]);
  const bool ended = child < 0 || ReceiveAll(ends[0], receive, patience);
  close(ends[0]);
  if (child < 0) return absl::ErrnoToStatus(fork_error, "cannot start a process");

  if (!ended) kill(child, SIGKILL);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (!ended) {
    return absl::DeadlineExceededError(
        internal::Cat("the process hung for ", patience.count(), " s"));
  }
  if (WIFSIGNALED(status)) {
    return absl::AbortedError(
        internal::Cat("the process crashed (", strsignal(WTERMSIG(status)), ")"));
  }
  if (WEXITSTATUS(status) == 0) return absl::OkStatus();
  return absl::AbortedError(internal::Cat("the process exited with status ", WEXITSTATUS(status)));
}

void SendToParent(std::string_view message) {
  std::string framed(message);
  std::ranges::replace(framed, '\0', '?');
  framed.push_back('\0');
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  for (std::string_view rest = framed; !rest.empty();) {
    const ssize_t written = write(pipe_to_parent, rest.data(), rest.size());
    if (written < 0 && errno != EINTR) return;
    rest.remove_prefix(std::max<ssize_t>(written, 0));
  }
}

}  // namespace gangway::testing
