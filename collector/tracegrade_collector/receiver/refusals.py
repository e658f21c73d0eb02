"""The ways in which a request is refused."""

from enum import Enum

RETRY_SECONDS = 1


class Status(Enum):
    """Why a request is refused, with its HTTP status and its gRPC code."""

    BAD_REQUEST = 400, 3
    UNAUTHENTICATED = 401, 16
    ORIGIN_NOT_ALLOWED = 403, 7
    NOT_FOUND = 404, 5
    WRONG_METHOD = 405, 12
    TOO_LARGE = 413, 8
    UNSUPPORTED_TYPE = 415, 3
    UNAVAILABLE = 503, 14

    def __init__(self, http: int, grpc: int) -> None:
        self.http, self.grpc = http, grpc


class Refusal(Exception):
    """The answer to a request that was not taken."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(message)
        self.status = status
