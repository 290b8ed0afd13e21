"""The failures that tokenway reports. Each protocol gives them its own shape."""


class TokenwayError(Exception):
    """A failure with a message that is fit to show to the caller."""

    status = 500
    code = "internal_error"
    should_retry = True
    """If false, clients are told not to send the request again, whatever the status."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class SetupError(TokenwayError):
    """The model, a flag or a file cannot be used."""


class InvalidRequest(TokenwayError):
    status = 400
    code = "invalid_request"


class UnsupportedParameter(InvalidRequest):
    code = "unsupported_parameter"


class ContextOverflow(InvalidRequest):
    code = "context_length_exceeded"

    def __init__(
        self, limit: int, prompt_tokens: int, output_tokens: int = 0, *, exact: bool = True
    ) -> None:
        size = prompt_tokens if exact else f"at least {prompt_tokens}"
        output = f"{output_tokens} more were requested" if output_tokens else "the reply needs room"
        advice = "Shorten the prompt" + " or lower max_tokens" * bool(output_tokens)
        # Clients recognise an overflow by the first sentence.
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, the prompt has "
            f"{size} tokens and {output}. {advice}.",
            "messages",
        )
        self.limit = limit
        self.prompt_tokens = prompt_tokens


class InvalidOutput(InvalidRequest):
    """The model wrote a value that does not fit the schema which the request has enforced."""

    status = 422
    code = "invalid_output"


class Unauthorized(TokenwayError):
    status = 401
    code = "invalid_api_key"


class Forbidden(TokenwayError):
    status = 403
    code = "forbidden"


class NotFound(TokenwayError):
    status = 404
    code = "not_found"


class UnknownModel(NotFound):
    code = "model_not_found"


class MethodNotAllowed(TokenwayError):
    status = 405
    code = "method_not_allowed"


class RequestTimeout(TokenwayError):
    status = 408
    code = "request_timeout"


class TooLarge(TokenwayError):
    status = 413
    code = "request_too_large"


class HeadersTooLarge(TooLarge):
    status = 431


class UnsupportedEncoding(TokenwayError):
    status = 415
    code = "unsupported_encoding"


class Overloaded(TokenwayError):
    status = 429
    code = "rate_limit_exceeded"


class StoreFailed(TokenwayError):
    status = 503
    code = "store_unavailable"


class StoreReadOnly(StoreFailed):
    """It takes no writes just now, but what it has can be read."""


class StoreFull(StoreReadOnly):
    status = 507
    code = "store_full"
    should_retry = False


class GenerationFailed(TokenwayError):
    """The engine gave up on this request, but can serve others."""

    code = "generation_failed"


class CommandFailed(TokenwayError):
    """An engine did not do what an admin told it. Part of it may have been done."""

    status = 502
    code = "engine_command_failed"
    should_retry = False

    def __init__(self, message: str, status: int = status) -> None:
        super().__init__(message)
        self.status = status


class Unavailable(TokenwayError):
    status = 503
    code = "engine_unavailable"


class ReplicaLost(Unavailable):
    """This request's replica is gone and it cannot go on, though others may be served."""


class Quarantined(InvalidRequest):
    """The request may be what killed two replicas."""

    status = 422
    code = "request_quarantined"


class Interrupted(Unavailable):
    """One try was broken off, and a further engine request may be able to go on."""

    def __init__(
        self, message: str, replica: str | None = None, outcome: type[TokenwayError] = ReplicaLost
    ) -> None:
        super().__init__(message)
        self.replica = replica
        self.outcome = outcome
        """The kind of error for the client, if none can."""


class Declined(Interrupted):
    """A replica did not take the request, so it is not asked again until there is a token."""


class Aborted(Interrupted):
    """Through no fault of the engine or the request, as by a pause. The same engine may go on."""


class Paused(Interrupted):
    """The engine takes no request until it is resumed."""
