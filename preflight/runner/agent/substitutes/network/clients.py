"""The lowest point of each of Python's usual HTTP clients at which a request's method is known.

A read gets a pass for its connection. Any other request is sent to the sink, and so never over such a connection.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

from ...fence import Fence
from ...imports import after_import
from .routes import Body, Route, Router, reading

_LOOPBACK = "127.0.0.1"
_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443}


def install(fence: Fence) -> None:
    """Follow each client once it is imported."""
    router = Router(fence)
    after_import("socket", router.give_passes)
    after_import("http.client", partial(_follow_http_client, router))
    for name in ("urllib3", "pip._vendor.urllib3"):
        after_import(name, partial(_follow_urllib3, router))
    for name in ("httpx", "httpx2"):
        after_import(name, partial(_follow_httpx, router))
    after_import("aiohttp", partial(_follow_aiohttp, router))


def _recorded(body: Body, chunks: Any, *arguments: Any, **options: Any) -> Iterator[bytes]:
    for chunk in chunks(*arguments, **options):
        body.add(chunk)
        yield chunk
    body.end()


async def _recorded_async(body: Body, chunks: Any, *arguments: Any, **options: Any) -> AsyncIterator[bytes]:
    async for chunk in chunks(*arguments, **options):
        body.add(chunk)
        yield chunk
    body.end()


def _follow_http_client(router: Router, client: Any) -> None:
    connection_class, response_class = client.HTTPConnection, client.HTTPResponse
    real_put, real_send = connection_class.putrequest, connection_class.send
    real_get, real_read = connection_class.getresponse, response_class.read

    def putrequest(self: Any, method: str, url: str, *arguments: Any, **options: Any) -> None:
        self._preflight_route = router.route(method, self.host, self.port or self.default_port, url)
        if self._preflight_route == "sink":
            self.close()
            self.sock = client.socket.create_connection((_LOOPBACK, router.fence.sink_port()))
        real_put(self, method, url, *arguments, **options)

    def send(self: Any, data: Any) -> None:
        if getattr(self, "_preflight_route", None) != "out":
            real_send(self, data)
            return
        with reading():
            real_send(self, data)

    def getresponse(self: Any) -> Any:
        response = real_get(self)
        if getattr(self, "_preflight_route", None) == "out" and not hasattr(self, "is_verified"):  # not urllib3's
            response._preflight_body = Body(router.fence)
        return response

    def read(self: Any, amt: int | None = None) -> Any:
        data = real_read(self, amt)
        if body := getattr(self, "_preflight_body", None):
            body.add(data)
            if self.isclosed() and not self.length:
                body.end()
        return data

    connection_class.putrequest, connection_class.send = putrequest, send
    connection_class.getresponse, response_class.read = getresponse, read


def _follow_urllib3(router: Router, urllib3: Any) -> None:
    """requests and botocore use it. It connects before `http.client` hears of the method, and decodes what it reads."""
    pool_class = urllib3.HTTPConnectionPool
    real_open = pool_class.urlopen

    def urlopen(
        self: Any, method: str, url: str, body: Any = None, headers: Any = None, *more: Any, **options: Any
    ) -> Any:
        route = router.route(method, self.host, self.port or _PORTS[self.scheme], url)
        if route == "as it is":
            return real_open(self, method, url, body, headers, *more, **options)
        if route == "sink":
            sink = pool_class(_LOOPBACK, router.fence.sink_port())
            host = f"{self.host}:{self.port}" if self.port and self.port != _PORTS[self.scheme] else self.host
            headers = {"Host": host, **(headers or self.headers)}
            return real_open(sink, method, url, body, headers, *more, **{**options, "assert_same_host": False})
        with reading():
            response = real_open(self, method, url, body, headers, *more, **options)
        for name in ("stream", "read"):
            vars(response).pop(name, None)  # after a redirect, it has been here before
        _record_urllib3(router.fence, response)
        return response

    pool_class.urlopen = urlopen


def _record_urllib3(fence: Fence, response: Any) -> None:
    real_read, body = response.read, Body(fence)

    def read(*arguments: Any, **options: Any) -> Any:
        data = real_read(*arguments, **options)
        body.add(data or b"")
        if not data and not response.length_remaining:
            body.end()
        return data

    response.read = read
    response.stream = partial(_recorded, Body(fence), response.stream)


def _follow_httpx(router: Router, httpx: Any) -> None:
    real_sync, real_async = httpx.HTTPTransport.handle_request, httpx.AsyncHTTPTransport.handle_async_request

    def route_of(transport: Any, request: Any) -> Route:
        url = request.url
        if getattr(transport._pool, "_uds", None) or url.scheme not in _PORTS:
            return "as it is"
        return router.route(
            request.method, url.host, url.port or _PORTS[url.scheme], url.path, "upgrade" in request.headers
        )

    def to_sink(request: Any) -> Any:
        url = request.url.copy_with(scheme="http", host=_LOOPBACK, port=router.fence.sink_port())
        return httpx.Request(request.method, url, headers=request.headers, stream=request.stream)

    def handle_request(self: Any, request: Any) -> Any:
        route = route_of(self, request)
        if route == "as it is":
            return real_sync(self, request)
        if route == "sink":
            return real_sync(httpx.HTTPTransport(verify=False), to_sink(request))
        with reading():
            response = real_sync(self, request)
        response.iter_bytes = partial(_recorded, Body(router.fence), response.iter_bytes)
        return response

    async def handle_async_request(self: Any, request: Any) -> Any:
        route = route_of(self, request)
        if route == "as it is":
            return await real_async(self, request)
        if route == "sink":
            return await real_async(httpx.AsyncHTTPTransport(verify=False), to_sink(request))
        with reading():
            response = await real_async(self, request)
        response.aiter_bytes = partial(_recorded_async, Body(router.fence), response.aiter_bytes)
        return response

    httpx.HTTPTransport.handle_request = handle_request
    httpx.AsyncHTTPTransport.handle_async_request = handle_async_request


def _follow_aiohttp(router: Router, aiohttp: Any) -> None:
    connector_class, reader_class = aiohttp.TCPConnector, aiohttp.StreamReader
    real_connect, real_data, real_end = connector_class.connect, reader_class.feed_data, reader_class.feed_eof

    async def connect(self: Any, req: Any, *arguments: Any, **options: Any) -> Any:
        route = router.route(req.method, req.url.host, req.url.port, req.url.path, "upgrade" in req.headers)
        if route == "sink":
            req.url = req.url.with_scheme("http").with_host(_LOOPBACK).with_port(router.fence.sink_port())
            req.proxy = None
        if route != "out":
            return await real_connect(self, req, *arguments, **options)
        with reading():
            connection = await real_connect(self, req, *arguments, **options)
        connection.protocol._preflight_body = Body(router.fence)
        return connection

    def feed_data(self: Any, data: Any, *arguments: Any) -> Any:
        if body := getattr(self._protocol, "_preflight_body", None):
            body.add(data)
        return real_data(self, data, *arguments)

    def feed_eof(self: Any) -> None:
        if body := getattr(self._protocol, "_preflight_body", None):
            body.end()
        real_end(self)

    connector_class.connect, reader_class.feed_data, reader_class.feed_eof = connect, feed_data, feed_eof
