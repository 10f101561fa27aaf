"""An attention backend for vLLM, which finds `register` through the `vllm.general_plugins` entry point."""

from tilewright.errors import UnsupportedError

# Its backend classes are internal, and change between releases.
TESTED_VERSION = "0.35.0"


def refusal(feature: str) -> UnsupportedError:
    return UnsupportedError(f"Tilewright's attention backend does not support {feature}")


def register() -> None:
    """Offers the backend as `--attention-backend CUSTOM`, unless another plugin has taken that name.

    Every vLLM calls this as it starts, whether or not the backend is wanted. So it must not fail, and it
    gives only a path, which vLLM imports when a user chooses the backend.
    """
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        custom = AttentionBackendEnum.CUSTOM
        is_taken = custom.is_overridden()
    except (ImportError, AttributeError):
        return
    if not is_taken:
        register_backend(custom, "tilewright.vllm.backend.TilewrightBackend")
