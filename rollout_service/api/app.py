"""The FastAPI application: its routes, its middleware and one error format for all of them."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ..errors import ApiError
from ..store import StoreUnavailableError
from . import engines, groups, health, policies, runs
from .auth import AuthMiddleware
from .context import ApiContext
from .openapi import add_schemas
from .responses import make_error_response
from .viewer import assets, routes
from .viewer.routes import ViewerContext


def create_api(context: ApiContext) -> FastAPI:
    """Create the application of a service, whose routes use `context`."""
    app = FastAPI(title="rollout-service", version=version("rollout-service"), redoc_url=None, redirect_slashes=False)
    app.state.context = context
    for module in (runs, groups, policies, engines, health):
        app.include_router(module.router)
    _add_viewer_and_error_handlers(app, ViewerContext(context.store, context.model))
    add_schemas(app)
    app.add_middleware(AuthMiddleware, api_key=context.settings.api_key, read_key=context.settings.read_key)
    return app


def create_viewer(viewer_context: ViewerContext) -> FastAPI:
    """Create an application with only the viewer's routes, for a group file. It has no key, so bind it to loopback."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    _add_viewer_and_error_handlers(app, viewer_context)
    app.add_middleware(AuthMiddleware)
    return app


def _add_viewer_and_error_handlers(app: FastAPI, viewer_context: ViewerContext) -> None:
    app.state.viewer_context = viewer_context
    for module in (routes, assets):
        app.include_router(module.router)
    for error_type in (
        ApiError,
        StoreUnavailableError,
        RequestValidationError,
        HTTPException,
        ClientDisconnect,
        Exception,
    ):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(request: Request, error: Exception) -> Response:
    """Convert an exception of a route into an error response."""
    match error:
        case ApiError():
            return make_error_response(error)
        case StoreUnavailableError():
            message = f"the store is unavailable: {error}; try again"
            return make_error_response(ApiError(503, "store_unavailable", message))
        case RequestValidationError():
            details = error.errors()
            message = "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in details)
            return make_error_response(ApiError(422, "invalid", message, str(details[0]["loc"][-1])))
        case HTTPException():
            message = f"{request.method} {request.url.path}: {error.detail}; /docs lists the routes"
            code = str(error.detail).lower().replace(" ", "_")
            response = make_error_response(ApiError(error.status_code, code, message))
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return make_error_response(
                ApiError(400, "incomplete", "the client disconnected before the end of the body")
            )
    return make_error_response(ApiError(500, "internal", "internal error; see the service's log"))
