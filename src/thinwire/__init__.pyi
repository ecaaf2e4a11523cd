from ._kernels.cpu.pool import set_threads as set_threads
from .errors import DecodeError as DecodeError
from .errors import PeerError as PeerError
from .errors import ThinwireError as ThinwireError
