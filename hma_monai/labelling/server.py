"""MONAI Label's own server, with our app inside it, our page beside it and the guard in front."""

import io
import json
import logging
import socket
from contextlib import redirect_stdout
from importlib import import_module
from sys import modules
from typing import TYPE_CHECKING, Any

import pydicom.uid
import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response

from ..core.errors import InputError
from .client_routes import client_routes
from .guards import Access, Guard
from .labels import Conflict
from .loop import Loop
from .page_routes import page_routes
from .studies import NoSuchImage

if TYPE_CHECKING:
    from .app import LabellingApp


def listen(access: Access) -> socket.socket:
    try:
        listening = socket.create_server(
            (access.host, access.port), family=socket.AF_INET6 if ":" in access.host else socket.AF_INET
        )
    except OSError as error:
        raise InputError(
            f"Cannot listen on {access.host}, port {access.port}: {error.strerror}. Choose another --port or --host."
        ) from error
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply to a browser waits 40 ms
    return listening


def serve(loop: Loop, access: Access, listening: socket.socket) -> None:
    """Answer requests until the process is told to stop."""
    config = uvicorn.Config(guarded_api(loop, access), lifespan="off", ws="none", log_level="warning", access_log=False)
    announce(loop, access.host, listening.getsockname()[1])
    uvicorn.Server(config).run([listening])


def announce(loop: Loop, host: str, port: int, scheme: str = "http") -> None:
    print(f"Labels and the retrained model are kept in {loop.settings.output_dir}")
    address = f"{scheme}://[{host}]:{port}/" if ":" in host else f"{scheme}://{host}:{port}/"
    print(f"Open {address} in a browser. Ctrl-C stops the server.", flush=True)


def guarded_api(loop: Loop, access: Access) -> FastAPI:
    api = load_monai_label()
    from monailabel.config import settings
    from monailabel.interfaces.utils.app import apps

    from .app import LabellingApp

    app = apps[settings.MONAI_LABEL_APP_DIR + settings.MONAI_LABEL_STUDIES] = LabellingApp(loop)
    take_over(api, app, access)
    return api


def load_monai_label() -> FastAPI:
    modules.setdefault("pydicom._storage_sopclass_uids", pydicom.uid)  # pydicom-seg wants this name from pydicom 2
    settings = import_module("monailabel.config").settings
    settings.MONAI_LABEL_SESSIONS = False  # they would keep uploads in the user's home
    for name in ("monailabel.endpoints", "monailabel.interfaces", "uvicorn.access"):  # they would name patients
        logging.getLogger(name).setLevel(logging.WARNING)
    with redirect_stdout(io.StringIO()):  # it announces that every origin is allowed, which `take_over` undoes
        return import_module("monailabel.app").app


def take_over(api: FastAPI, app: "LabellingApp", access: Access) -> None:
    """Put our routes before MONAI Label's, and the guard in place of its middleware. `api` may be starting up."""
    api.router.routes[:0] = [*page_routes(app.loop).routes, *client_routes(app).routes]
    for kind in (InputError, RequestValidationError, Exception):
        api.add_exception_handler(kind, _explain)
    api.user_middleware.clear()
    api.middleware_stack = Guard(api.build_middleware_stack(), access)


def _explain(request: Request, error: Exception) -> Response:
    content: dict[str, Any] = {"detail": str(error)}
    status = 404 if isinstance(error, NoSuchImage) else 400
    if isinstance(error, Conflict):
        status, content["revision"] = 409, error.revision
    elif isinstance(error, RequestValidationError):
        problems = (f"{' '.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        content["detail"] = f"The request is malformed. {'; '.join(problems)}."
    elif not isinstance(error, InputError):
        status, content["detail"] = 500, "The server failed. Its terminal says why."
    return Response(json.dumps(content), status, media_type="application/json")  # in ASCII, whatever text was sent
