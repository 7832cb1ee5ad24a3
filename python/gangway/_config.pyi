"""What the build knew. It writes the module itself."""

VERSION: str
TORCH: str  # the minor version of PyTorch that the package was built for, or empty
COMMAND: str  # the path of the native command, from the package's folder
