"""What the build was compiled against. It writes this module."""

TORCH: str  # such as "2.10"
