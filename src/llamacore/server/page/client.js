// Talks to the server. Every failure becomes an error whose message a person can act on.
"use strict";

class Refusal extends Error {
  constructor(message, {status, code} = {}) {
    super(message);
    this.needsKey = status === 401;
    this.isTooLong = status === 413 || code === "context_length_exceeded";
  }
}

// Paths are relative, so that the page also works under a prefix.
async function call(path, key, options = {}) {
  const wrongKey = new Refusal(key ? "The API key is wrong." : "Enter the API key above.", {status: 401});
  if (/[^!-~]/.test(key)) throw wrongKey;  // no key is like that, and a header could not hold it
  const headers = {"Content-Type": "application/json", ...(key && {Authorization: `Bearer ${key}`})};
  const response = await fetch(path, {...options, headers}).catch(() => {
    throw new Error("The server cannot be reached. Check that it is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw wrongKey;
  const {error} = await response.json().catch(() => null) ?? {};
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw new Refusal(message, {status: response.status, code: error?.code});
}

async function chatModels(key, signal) {
  const {data} = await (await call("v1/models", key, {signal})).json();
  return data.filter(model => (model.task ?? "generate") === "generate");
}

// The chunks of a streamed reply.
async function* completionChunks(request, key, signal) {
  const body = JSON.stringify({...request, stream: true, stream_options: {include_usage: true}});
  const response = await call("v1/chat/completions", key, {method: "POST", body, signal});
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const {value, done} = await reader.read().catch(() => ({done: true}));
    if (done) throw new Error("The connection to the server was lost.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter(line => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Refusal(chunk.error.message, chunk.error);
      yield chunk;
    }
  }
}
