"""An OpenAI-compatible server for one local model."""

from routing_core.extras import require

require("fastapi", "serve")
require("uvicorn", "serve")
