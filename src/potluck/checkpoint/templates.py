"""Where a folder and a GGUF header keep a model's chat templates. The usual one is named `default`."""

import re

TEMPLATE_FILE, TEMPLATES_FOLDER = "chat_template.jinja", "additional_chat_templates"
TEMPLATE_KEY = "tokenizer.chat_template"


def template_path(name: str) -> str:
    """Within a folder. The name may come from a model's file, so it cannot lead elsewhere."""
    return (
        TEMPLATE_FILE if name == "default" else f"{TEMPLATES_FOLDER}/{re.sub('[^A-Za-z0-9_-]', '_', name)[:64]}.jinja"
    )


def template_key(name: str) -> str:
    return TEMPLATE_KEY if name == "default" else f"{TEMPLATE_KEY}.{name}"
