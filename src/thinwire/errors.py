"""The exceptions that thinwire adds. Bad arguments raise TypeError or ValueError."""


class ThinwireError(Exception):
    """Base of thinwire's own exceptions."""


class DecodeError(ThinwireError):
    """The bytes are not a packet that this release can decode."""


class PeerError(ThinwireError):
    """Another rank failed, left, or disagrees about the call."""
