"""Puts the routes, the chat page and the guards together."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any, TypeAlias

from fastapi import Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from llamacore import Model, __version__
from llamacore.server import body, completions, native, props, tokens, vectors
from llamacore.server.apis import Apis
from llamacore.server.body import Fields, Json
from llamacore.server.errors import ApiError, for_client, refusals
from llamacore.server.exchange import Answer, Emit, Exchange
from llamacore.server.guards import Cors, KeyGuard, SiteGuard, check_settings
from llamacore.server.limits import Limits
from llamacore.server.metrics import CountRequests
from llamacore.server.models import Models
from llamacore.server.on_demand import OnDemand, Task
from llamacore.server.page import page
from llamacore.server.service import Service, Shared

_Answer: TypeAlias = Callable[[Service, Any, Emit], Awaitable[Answer]]

_POSTS: dict[str, tuple[type[Fields], _Answer]] = {
    "/v1/completions": (completions.TextBody, completions.answer),
    "/v1/embeddings": (vectors.EmbeddingBody, vectors.embed),
    "/v1/rerank": (vectors.RerankBody, vectors.rerank),
    "/tokenize": (tokens.TokenizeBody, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeBody, tokens.detokenize),
    "/completion": (native.CompletionBody, native.complete),
    "/infill": (native.InfillBody, native.infill),
    "/apply-template": (props.TemplateBody, props.apply_template),
}
_TASKS: dict[str, Task] = {"/v1/embeddings": "embed", "/v1/rerank": "rerank"}  # the other routes generate


def create_app(
    model: Model | Mapping[str, Model | OnDemand],
    *,
    alias: str | None = None,
    api_key: str | None = None,
    cors_origins: Collection[str] = (),
    allowed_hosts: Collection[str] = (),
    limits: Limits | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> FastAPI:
    """An ASGI application that serves `model`, alone or mounted in another. It never closes a `Model`.

    Several models are given by their names, and each `OnDemand` is loaded when a request needs it.
    `alias` is the model's name in responses. `cors_origins` are the sites whose pages may call it.
    `allowed_hosts` are the names that it answers to beside localhost, or "*" for all; without any, names are
    checked only on loopback connections. `defaults` are options of `Model.generate`, which requests override.
    """
    check_settings(api_key, cors_origins, allowed_hosts)
    origins = [origin.lower().removesuffix("/") for origin in cors_origins]  # as a browser spells them
    keyed = [] if api_key is None else [Depends(KeyGuard(api_key))]
    shared = Shared(limits or Limits())
    models = Models(_by_name(model, alias), defaults or {}, shared)

    app = FastAPI(title="llamacore", version=__version__, openapi_url=None, redirect_slashes=False)
    app.add_api_route("/", page, methods=["GET", "HEAD"])
    app.add_api_route("/health", _health, methods=["GET", "HEAD"])
    apis = Apis(shared.limits)
    for (method, path), endpoint in (_gets(models, shared) | apis.others).items():
        app.add_api_route(path, endpoint, methods=[method], dependencies=keyed, response_model=None)
    for path, (kind, answer) in (apis.posts | _POSTS).items():
        endpoint = _post(models, shared, _TASKS.get(path, "generate"), kind, answer)
        app.add_api_route(path, endpoint, methods=["POST"], dependencies=keyed)
    for fault in (ApiError, HTTPException, Exception):
        app.add_exception_handler(fault, _on_error)

    # The last one added sees a request first.
    if origins:
        app.add_middleware(
            Cors, allow_origins=origins, allow_methods=["GET", "POST", "DELETE"], allow_headers=["*"]
        )
    app.add_middleware(SiteGuard, hosts=allowed_hosts, origins=origins)
    app.add_middleware(CountRequests, metrics=shared.metrics)
    return app


def _by_name(model: object, alias: str | None) -> Mapping[str, Model | OnDemand]:
    if isinstance(model, Model):
        return {alias or model.path.stem: model}
    if not isinstance(model, Mapping):
        raise TypeError(f"model must be a llamacore.Model, or a dict of models, not {type(model).__name__}")
    if alias is not None:
        raise ValueError("alias names a single Model. In a dict of models, the keys are the names")
    if not model:
        raise ValueError("the dict of models is empty")
    for name, each in model.items():
        if not (isinstance(name, str) and name and isinstance(each, Model | OnDemand)):
            raise TypeError(
                f"each model must be a Model or an OnDemand under a name, unlike {name!r}: {each!r}"
            )
    return model


async def _health() -> dict[str, str]:
    return {"status": "ok"}


def _gets(models: Models, shared: Shared) -> dict[tuple[str, str], Callable[..., Awaitable[Json | Response]]]:
    async def cards() -> Json:
        return {"object": "list", "data": models.cards()}

    async def card(name: str) -> Json:
        return models.card(name)

    async def properties(model: str | None = None) -> Response:
        async def work(emit: Emit) -> Answer:
            with shared.places(1):
                async with models.lease(models.choose(model, "generate")) as service:
                    return props.props(service)

        return Exchange(work, shared.limits.stall_seconds)

    async def metrics() -> Response:
        return Response(generate_latest(shared.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return {
        ("GET", "/v1/models"): cards,
        ("GET", "/v1/models/{name:path}"): card,
        ("GET", "/props"): properties,
        ("GET", "/metrics"): metrics,
    }


def _post(
    models: Models, shared: Shared, task: Task, kind: type[Fields], answer: _Answer
) -> Callable[[Request], Awaitable[Response]]:
    limits = shared.limits

    async def endpoint(request: Request) -> Response:
        most_bytes = limits.body_bytes or (64 << 20 if models.may_take_images() else 4 << 20)
        data = await body.read(request, most_bytes, limits)

        async def work(emit: Emit) -> Answer:
            with shared.places(1):
                fields = await asyncio.to_thread(body.parse, data, kind, limits)
                async with models.lease(models.choose(fields.model, task)) as service:
                    with refusals(service.model, service.name, fields.model_fields_set - {"model"}):
                        return await answer(service, fields, emit)

        return Exchange(work, limits.stall_seconds)

    return endpoint


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error = ApiError(message, status=error.status_code, headers=error.headers)
    return for_client(error).response(request.scope)
