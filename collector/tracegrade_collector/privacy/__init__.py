"""Transforms see every span and log record, sampled or not, on the way in or out."""


class TransformWarning(UserWarning):
    """What a transform in a helper process has to say in the collector's log."""
