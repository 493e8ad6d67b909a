"""Variables that only name a certificate file, a cache or a back end. `run` allows none of them."""

import os
from collections.abc import Iterator

_CERTIFICATES = """
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE AWS_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO
    GIT_SSL_CAPATH NODE_EXTRA_CA_CERTS GRPC_DEFAULT_SSL_ROOTS_FILE_PATH HTTPLIB2_CA_CERTS NIX_SSL_CERT_FILE
    PGSSLROOTCERT CARGO_HTTP_CAINFO WEBSOCKET_CLIENT_CA_BUNDLE
"""
_DATA = """
    NLTK_DATA TESSDATA_PREFIX GDAL_DATA PROJ_DATA PROJ_LIB PYTHONTZPATH TZDIR QT_PLUGIN_PATH
    QT_QPA_PLATFORM_PLUGIN_PATH PLAYWRIGHT_BROWSERS_PATH
"""
# Not XDG_CACHE_HOME, as programs keep their logins there too.
_CACHES = """
    TIKTOKEN_CACHE_DIR DATA_GYM_CACHE_DIR HF_HOME HF_HUB_CACHE HUGGINGFACE_HUB_CACHE HF_DATASETS_CACHE
    TRANSFORMERS_CACHE SENTENCE_TRANSFORMERS_HOME FASTEMBED_CACHE_PATH TORCH_HOME TORCH_EXTENSIONS_DIR
    KERAS_HOME TFHUB_CACHE_DIR SCIKIT_LEARN_DATA SEABORN_DATA NUMBA_CACHE_DIR TRITON_CACHE_DIR MPLCONFIGDIR
    PIP_CACHE_DIR TLDEXTRACT_CACHE
"""
_CHOICES = """
    MPLBACKEND QT_QPA_PLATFORM QT_API PYTEST_QT_API SDL_VIDEODRIVER SDL_AUDIODRIVER GDK_BACKEND KIVY_WINDOW
    PYOPENGL_PLATFORM MUJOCO_GL LIBGL_ALWAYS_SOFTWARE PYVISTA_OFF_SCREEN KERAS_BACKEND JAX_PLATFORMS
    JAX_PLATFORM_NAME NUMBA_DISABLE_JIT NUMBA_THREADING_LAYER MKL_THREADING_LAYER CUDA_VISIBLE_DEVICES
    PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION PYTHON_KEYRING_BACKEND HF_HUB_OFFLINE HF_DATASETS_OFFLINE
    TRANSFORMERS_OFFLINE GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL
"""
_NAMES = tuple(f"{_CERTIFICATES} {_DATA} {_CACHES} {_CHOICES}".split())


def names() -> tuple[str, ...]:
    return tuple(name for name in _NAMES if name in os.environ)


def read_paths() -> Iterator[str]:
    return _paths(f"{_CERTIFICATES} {_DATA}")


def caches() -> Iterator[str]:
    """Libraries write to these even when they find all that they need."""
    return filter(os.path.isdir, _paths(_CACHES))


def logins() -> Iterator[str]:
    """Those that are kept in one of the caches."""
    return (f"{home}/{name}" for home in _paths("HF_HOME") for name in ("token", "stored_tokens"))


def _paths(variables: str) -> Iterator[str]:
    for name in variables.split():
        for path in filter(None, os.environ.get(name, "").split(os.pathsep)):
            yield os.path.abspath(os.path.expanduser(path))


def without_chown(keeps_own: bool) -> dict[str, str]:
    """For root, GNU tar restores each file's owner, and fails without the capability for that."""
    own = os.environ.get("TAR_OPTIONS", "") if keeps_own else ""
    options = f"--no-same-owner {own}".strip()
    return {"TAR_OPTIONS": options} if os.geteuid() == 0 else {}
