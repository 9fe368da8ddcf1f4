"""The one machine that others dial. It assigns layers, hands out files, and forwards streams."""
