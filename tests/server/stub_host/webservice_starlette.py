"""A minimal host that, like the inference toolkit, loads `handler.py` after startup."""

import os
import runpy
from contextlib import asynccontextmanager

from starlette.applications import Starlette
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.routing import Route


@asynccontextmanager
async def lifespan(app):
    model_directory = os.environ["HF_MODEL_DIR"]
    app.state.handler = runpy.run_path(f"{model_directory}/handler.py")["EndpointHandler"](
        model_directory
    )
    yield
    app.state.handler.close()


async def predict(request):
    try:
        return JSONResponse(request.app.state.handler(await request.json()))
    except ValueError as error:
        return JSONResponse({"error": str(error)}, 400)


async def identify_host(request):
    return PlainTextResponse("the host")


routes = [
    Route("/", predict, methods=["POST"]),
    Route("/health", identify_host),
    Route("/host-route", identify_host),
]
app = Starlette(routes=routes, lifespan=lifespan)
