"""Everything that moeserve raises on purpose."""


class Error(Exception):
    """The base class. A message names the thing, the value and the remedy."""


class InvalidRequest(Error):
    """The call or a setting is wrong, so trying again cannot help."""


class Unavailable(Error):
    """The service, or a shard that the call needs, cannot answer now."""


class DeadlineExceeded(Error):
    """The call's timeout passed."""


class Unauthenticated(Error):
    """The token or certificate is missing or wrong."""


class CheckpointError(Error):
    """The model's files are missing, damaged or in a form that moeserve does not serve."""


class WrongModel(InvalidRequest):
    """The service holds other weights than the caller expects."""


class Overloaded(Unavailable):
    """A queue or a connection limit is full. Back off, then try again."""


class StillUnavailable(Unavailable, DeadlineExceeded):
    """The service stayed unavailable until the call's timeout passed."""
