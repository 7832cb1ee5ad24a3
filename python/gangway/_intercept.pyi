"""The extension module behind `gangway.torch`. Import PyTorch first."""

def set_runtime(capsule: object, /) -> None:
    """Sends this thread's ATen ops through the runtime in a capsule, or with None through none."""
