"""Generate with a loop of one's own, and show how sure the model is of each token."""

import llamacore

model = llamacore.Model("HuggingFaceTB/SmolLM2-135M-Instruct")
tokens = model.tokenizer.encode("The capital of France is")
context = llamacore.Context(model)
unfiltered = llamacore.Sampler(temperature=1, top_k=0, top_p=1, min_p=0)
state = llamacore.Sampler(temperature=0, repeat_penalty=1.2).start(tokens)

for _ in range(12):
    logits = context.eval(tokens)
    tokens = [state.sample(logits)]
    print(f"{unfiltered.probabilities(logits)[tokens[0]]:6.1%} {model.tokenizer.decode(tokens)!r}")
