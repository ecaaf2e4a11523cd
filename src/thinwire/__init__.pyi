from . import sparse as sparse
from ._kernels.cpu.pool import set_threads as set_threads
from .arrays.hashing import index_hash as index_hash
from .arrays.hashing import mix_hash as mix_hash
from .errors import DecodeError as DecodeError
from .errors import PeerError as PeerError
from .errors import ThinwireError as ThinwireError
