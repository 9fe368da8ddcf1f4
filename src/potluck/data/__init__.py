"""Users' text: prompts, chat templates and tokens."""
