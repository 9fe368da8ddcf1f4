"""From messages to a prompt, in the form that a model's own chat template expects."""
