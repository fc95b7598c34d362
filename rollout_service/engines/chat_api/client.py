"""The HTTP client of a chat API, with retries, a concurrency limit and a rate limit."""

import asyncio
import logging
import time
import urllib.request
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from rollout_client.backoff import compute_backoff_s

from ...errors import EpisodeError, SetupError, format_exception
from ...runtime.deadline import Deadline
from ...settings import Settings, is_loopback
from .wire import CONTEXT_OVERFLOW_PATTERN, ChatCompletion, parse_retry_after_s

log = logging.getLogger(__name__)
MAX_CONCURRENT_REQUESTS = 32
_MAX_BACKOFF_S = 60
_MIN_LOGGED_DELAY_S = 10


class RetryableError(Exception):
    """A failed request that may succeed if it is repeated.

    If `is_busy` is set, the attempt does not count toward `max_generation_tries`, and all episodes wait.
    `retry_after_s` is the delay that the API requested, if any.
    """

    def __init__(self, message: str, is_busy: bool = False, retry_after_s: float | None = None) -> None:
        super().__init__(message)
        self.is_busy = is_busy
        self.retry_after_s = retry_after_s


class ChatApiClient:
    """Sends requests to the API at `base_url`. All episodes share its limits. Errors and logs never contain the key."""

    initial_backoff_s = 0.5

    def __init__(self, base_url: str, settings: Settings) -> None:
        url = urlsplit(base_url)
        self._url = url._replace(path=f"{url.path.rstrip('/').removesuffix('/chat/completions')}/chat/completions")
        self.name = f"{url.scheme}://{url.netloc}"  # The query string may contain a key.
        self._settings = settings
        self._api_key = settings.engine_api_key.get_secret_value() if settings.engine_api_key else ""
        if not (self._api_key.isascii() and self._api_key.isprintable()):
            raise SetupError("engine_api_key contains a line break or another character that is invalid in a header")
        headers = {"content-type": "application/json"}
        if self._api_key:
            headers["authorization"] = f"Bearer {self._api_key}"
        bypass_proxy = is_loopback(url.hostname or "") or urllib.request.proxy_bypass(url.netloc)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            headers=headers,
            timeout=aiohttp.ClientTimeout(total=settings.generation_timeout_s, sock_connect=30),
            proxy=None if bypass_proxy else urllib.request.getproxies().get(url.scheme),
        )
        self._request_slots = asyncio.Semaphore(settings.episodes_per_engine or MAX_CONCURRENT_REQUESTS)
        self._rate_limit_lock = asyncio.Lock()
        self._next_request_time = 0.0
        self._max_tokens_field = "max_tokens"

    async def aclose(self) -> None:
        await self._session.close()

    async def complete(
        self, body: dict[str, Any], max_tokens: int | None, deadline: Deadline
    ) -> tuple[ChatCompletion, int]:
        """Request a completion of at most `max_tokens` for `body`. Return it and the number of requests sent.

        Only the successful request counts toward `deadline`.
        """
        with deadline.suspend():
            await self._request_slots.acquire()
        try:
            return await self._send_with_retries(body, max_tokens, deadline)
        finally:
            self._request_slots.release()

    async def _send_with_retries(
        self, body: dict[str, Any], max_tokens: int | None, deadline: Deadline
    ) -> tuple[ChatCompletion, int]:
        request_count = 0
        failure_count = 0
        start_time = time.monotonic()
        while True:
            with deadline.suspend():
                await self._wait_for_rate_limit()
            request_count += 1
            request_time = time.monotonic()
            try:
                return await self._send_request(body, max_tokens), request_count
            except RetryableError as error:
                deadline.exclude_time(time.monotonic() - request_time)
                backoff_s = compute_backoff_s(request_count, self.initial_backoff_s, _MAX_BACKOFF_S)
                delay_s = error.retry_after_s or backoff_s
                if error.is_busy:  # The rate limit applies to the whole account, so every episode waits.
                    self._delay_all_requests(delay_s)
                else:
                    failure_count += 1
                has_timed_out = error.is_busy and request_time - start_time > self._settings.generation_timeout_s
                if failure_count >= self._settings.max_generation_tries or has_timed_out:
                    raise EpisodeError("engine", f"{self.name} failed {request_count} times: {error}") from None
            with deadline.suspend():
                await asyncio.sleep(delay_s)

    async def _wait_for_rate_limit(self) -> None:
        """Wait until the next request may be sent. Callers proceed in FIFO order."""
        async with self._rate_limit_lock:
            while (delay_s := self._next_request_time - time.monotonic()) > 0:
                await asyncio.sleep(delay_s)
            requests_per_minute = self._settings.engine_requests_per_minute
            if requests_per_minute:
                self._next_request_time = time.monotonic() + 60 / requests_per_minute

    def _delay_all_requests(self, delay_s: float) -> None:
        resume_time = time.monotonic() + delay_s
        if delay_s > _MIN_LOGGED_DELAY_S and resume_time > self._next_request_time + _MIN_LOGGED_DELAY_S:
            log.warning("%s is at its rate limit; waiting %.0f s", self.name, delay_s)
        self._next_request_time = max(self._next_request_time, resume_time)

    async def _send_request(self, body: dict[str, Any], max_tokens: int | None) -> ChatCompletion:
        """Send one request. Raise RetryableError for a transient failure, and EpisodeError for a permanent one."""
        limit_field = self._max_tokens_field
        limit = {limit_field: max_tokens} if max_tokens else {}
        data = msgspec.json.encode(self._settings.engine_extra_body | body | limit)
        try:
            # A redirect would send the prompt to a server that is not configured.
            async with self._session.post(self._url.geturl(), data=data, allow_redirects=False) as response:
                content = await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            # The message of any error but an OSError can contain the URL of the API or of a proxy.
            message = format_exception(error) if isinstance(error, OSError) else type(error).__name__
            raise RetryableError(message) from None
        status = response.status
        if status == 200:
            try:
                return ChatCompletion(content)
            except (ValueError, RecursionError) as error:
                raise RetryableError(f"invalid response ({error}): {self._format_redacted_body(content)}") from None
        if status in (401, 403):  # The body is omitted, because it may quote a part of the key.
            raise EpisodeError(
                "engine", f"{self.name} returned HTTP {status}; check ROLLOUT_ENGINE_API_KEY and its permissions"
            )
        message = f"HTTP {status}: {self._format_redacted_body(content)}"
        retry_after_s = parse_retry_after_s(response.headers)
        if status in (408, 409) or status >= 500 or (status == 429 and b"insufficient_quota" not in content):
            is_busy = status == 429 or retry_after_s is not None
            raise RetryableError(message, is_busy=is_busy, retry_after_s=retry_after_s)
        if status in (400, 413, 422) and CONTEXT_OVERFLOW_PATTERN.search(message):
            raise EpisodeError("prompt_too_long", message)
        if status == 400 and max_tokens and limit_field == "max_tokens" and "max_completion_tokens" in message:
            # OpenAI's reasoning models accept only max_completion_tokens, and some other servers only max_tokens.
            self._max_tokens_field = "max_completion_tokens"
            raise RetryableError(message, is_busy=True)
        hint = "; check --model, and that --engine has the path of the API's base URL" if status == 404 else ""
        raise EpisodeError("engine", f"{self.name} rejected the request with {message}{hint}")

    def _format_redacted_body(self, content: bytes) -> str:
        """Return the start of the response body `content`, without the API key and the URL's query string."""
        text = content[:10_000].decode(errors="replace")
        for secret in filter(None, (self._api_key, self._url.query)):
            text = text.replace(secret, "[hidden]")
        return text[:600]
