"""What each client asks a real model, in tests/clients. The same words let the clients share cached prompts."""

import pydantic

CAPITAL = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
AS_JSON = [{"role": "user", "content": "Give the capital of France as JSON, with the keys city and is_in_europe."}]
TIDE = [{"role": "user", "content": "When is high water in Cork today? Use the tool."}]
TOWN = {"type": "object", "properties": {"town": {"type": "string"}}, "required": ["town"]}
TIDE_TOOL = {"name": "tide", "description": "Looks up high water.", "parameters": TOWN}
HIGH_WATER = "High water in Cork is at 11:47."


class Capital(pydantic.BaseModel):
    city: str
    is_in_europe: bool


PARIS = Capital(city="Paris", is_in_europe=True)
