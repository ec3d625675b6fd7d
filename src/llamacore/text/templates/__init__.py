"""From messages to the text of a prompt, through a chat template."""
