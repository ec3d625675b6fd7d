"""Ask a small model two questions, and print its answers as they come."""

import llamacore

model = llamacore.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
chat = model.chat(system="Answer briefly.")
for question in ("What is the capital of France?", "Why is the sky blue?"):
    print(f"> {question}")
    for piece in chat.stream(question, temperature=0, max_tokens=80):
        print(piece, end="", flush=True)
    print()
