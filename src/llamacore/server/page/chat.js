// The conversation and its controls.
"use strict";

const FIELDS = ["key", "system", "temperature"];
const NO_DRAFT = {text: "", images: []};
const NO_REPLY = {reasoning: "", reply: "", note: "", error: "", unfinished: false};

let chat = {turns: [], oldest: 0};  // `oldest` is the first turn that the model still sees
let previousChat = null;            // what "New chat" put away
let views = [];                     // one for each turn
let models = [], modelId = null;
let running = null;                 // the AbortController of the reply in progress
let editing = null;                 // {index, draft}: the turn in the composer, and what was there before

const key = () => $("key").value.trim();
const model = () => models.find(each => each.id === modelId);
const takesImages = () => model()?.input_modalities?.includes("image") ?? true;
const notify = text => $("notice").textContent = text;

function save() {
  const fields = Object.fromEntries(FIELDS.map(id => [id, $(id).value]));
  $("unsaved").textContent = saveState({chat, modelId, fields, isRunning: Boolean(running), draft: editing?.draft ?? draft()});
}

// Replies

// Undefined stands for the model's own, and NaN for a mistake. Many keyboards have only a decimal comma.
function temperature() {
  const text = $("temperature").value.trim().replace(",", ".");
  return !text ? undefined : /^[\d.]+$/.test(text) ? Number(text) : NaN;
}

function isReady() {
  if (running) return false;
  const isValid = !Number.isNaN(temperature());
  notify(isValid ? "" : "The temperature must be a number, such as 0.7.");
  if (!isValid) showSettings(true);
  return isValid;
}

// For the last turn. If that has the start of a reply, the model continues it.
function request() {
  const system = $("system").value.trim(), messages = system ? [{role: "system", content: system}] : [];
  const last = chat.turns.at(-1), continues = Boolean(last.reply || last.reasoning);
  for (const turn of chat.turns.slice(chat.oldest).filter(turn => !isUnanswered(turn))) {
    const images = (takesImages() ? turn.images : []).map(url => ({type: "image_url", image_url: {url}}));
    messages.push({role: "user", content: images.length ? [...images, {type: "text", text: turn.text}] : turn.text});
    if (turn !== last) messages.push({role: "assistant", content: turn.reply});
  }
  if (continues) messages.push({role: "assistant", content: last.reply, reasoning_content: last.reasoning});
  return {model: modelId, messages, temperature: temperature(), continue_final_message: continues};
}

// Adds the server's pieces to the turn, and returns whether the reply ended because the context is full.
async function receive(view, signal) {
  const {turn} = view;
  let pieces = 0, start = 0;
  for await (const {choices, usage, timings} of completionChunks(request(), key(), signal)) {
    const {delta = {}, finish_reason} = choices[0] ?? {};
    if (finish_reason) Object.assign(turn, {note: "", unfinished: finish_reason === "length"});
    if (usage) {
      if (!model()?.max_model_len) await loadModels(signal);  // which is known once the model has loaded
      const isFull = turn.unfinished && usage.total_tokens >= model()?.max_model_len;
      const speed = `${usage.completion_tokens} tokens, ${timings.predicted_per_second.toFixed(1)} tokens/s`;
      turn.note = turn.unfinished ? `${isFull ? "The context is full" : "Cut short"} · ${speed}` : speed;
      if (isFull) return true;
    } else if (delta.content || delta.reasoning_content) {
      turn.reasoning += delta.reasoning_content ?? "";
      turn.reply += delta.content ?? "";
      // Until the server gives its own figure, a piece stands for a token.
      start ||= performance.now();
      const rate = 1000 * pieces++ / (performance.now() - start);
      turn.note = `${turn.reply ? "Writing" : "Thinking"}…${pieces > 8 && isFinite(rate) ? ` ${rate.toFixed(1)} tokens/s` : ""}`;
      view.drawSoon();
    }
  }
  return false;
}

// Leaves out the older half of the earlier turns. That is rare enough for the server's prefix cache to stay useful.
function forget() {
  const earlier = chat.turns.length - 1 - chat.oldest;
  setOldest(chat.oldest + Math.ceil(earlier / 2));
  return earlier > 0;
}

// Gets the last turn's reply, or the rest of it. If no new text comes, the turn gets back what `fallback` holds.
async function answer(fallback = {}) {
  const view = views.at(-1), {turn} = view, {oldest} = chat, {signal} = setRunning(new AbortController());
  Object.assign(turn, {note: "Waiting for the model…", error: "", unfinished: true});
  view.draw();
  $("scroller").scrollTop = $("scroller").scrollHeight;
  save();
  await loadModels(signal);  // the server may have started again, with others
  for (let again = true; again;) {
    try {
      again = await receive(view, signal) && !signal.aborted && forget();
    } catch (error) {
      again = error.isTooLong && !signal.aborted && forget();
      if (again) continue;
      if (!turn.reply && !turn.reasoning) Object.assign(turn, fallback);
      turn.note = signal.aborted ? "Stopped" : "";
      if (signal.aborted) break;
      turn.error = explained(error, turn);
      setOldest(oldest);  // forgetting did not help
    }
  }
  if (running?.signal === signal) setRunning(null);
  view.draw();
  save();
}

function explained(error, turn) {
  if (error.needsKey) $("login").hidden = false;
  if (!error.isTooLong) return error.message;
  if (turn.reply || turn.reasoning) return "This reply fills the model's context. Send another message to go on.";
  return `This message is too long. Edit it, or send another. The server said: ${error.message}`;
}

function setRunning(controller) {
  running = controller;
  $("send").textContent = running ? "Stop" : "Send";
  $("log").ariaBusy = document.body.classList.toggle("busy", Boolean(running));
  return running;
}

// The log

function showChat(next) {
  running?.abort();
  setRunning(null);
  stopEditing();
  chat = next;
  views = [];
  $("log").replaceChildren();
  chat.turns.forEach(addView);
  setOldest(chat.oldest);
  $("restore").hidden = !previousChat;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

function addView(turn) {
  views.push(new TurnView(turn));
  $("log").append(views.at(-1).element);
}

function setOldest(index) {
  chat.oldest = index;
  views.forEach((view, i) => view.element.classList.toggle("oldest", i > 0 && i === index));
}

const ACTIONS = {
  copy: (view, button) => copy(view.turn.reply, button),
  copyCode: (view, button) => copy(button.closest(".code").querySelector("code").textContent, button),
  resume: () => isReady() && answer(),
  regenerate({turn}) {
    if (!isReady()) return;
    const {reasoning, reply, unfinished} = turn;
    Object.assign(turn, NO_REPLY);
    answer(reply ? {reasoning, reply, unfinished} : {});
  },
  edit(view) {
    stopEditing();
    editing = {index: views.indexOf(view), draft: draft()};
    view.element.classList.add("edited");
    $("editing").hidden = false;
    setDraft(view.turn);
    $("message").focus();
  },
};

function stopEditing() {
  if (!editing) return;
  views[editing.index].element.classList.remove("edited");
  $("editing").hidden = true;
  setDraft(editing.draft);
  editing = null;
}

// The composer

function draft() {
  return {text: $("message").value, images: [...$("attached").querySelectorAll("img")].map(image => image.src)};
}

function setDraft({text, images}) {
  $("message").value = text;
  $("attached").replaceChildren(...images.map(thumbnail));
}

function thumbnail(url) {
  const button = Object.assign(document.createElement("button"), {title: "Remove this image"});
  button.onclick = () => button.remove();
  button.append(picture(url));
  return button;
}

async function attach(files) {
  for (const file of [...files]) {
    if (!takesImages()) return notify("This model does not take images.");
    const reader = new FileReader();
    if (file.type.startsWith("image/")) await new Promise(done => { reader.onloadend = done; reader.readAsDataURL(file); });
    if (reader.result) $("attached").append(thumbnail(reader.result));
    else notify(`${file.name} cannot be read as an image.`);
  }
}

function send() {
  const {text, images} = draft(), index = editing?.index ?? chat.turns.length;
  if (!(text.trim() || images.length) || !isReady()) return;
  if (images.length && !takesImages()) return notify("This model does not take images. Click an image to remove it.");
  setDraft(NO_DRAFT);
  stopEditing();
  views.splice(index).forEach(view => view.element.remove());
  chat.turns.splice(index, Infinity, {text: text.trimEnd(), images, ...NO_REPLY});
  addView(chat.turns[index]);
  setOldest(chat.oldest < index ? chat.oldest : 0);
  answer();
}

// Models and settings

// A reply gives its `signal`, and shows failures itself.
async function loadModels(signal) {
  try {
    models = await chatModels(key(), signal);
  } catch (error) {
    if (error.needsKey) $("login").hidden = false;
    if (!signal) notify(error.message);
    return;
  }
  $("login").hidden = true;
  $("models").replaceChildren(...models.map(({id}) => new Option(id, id)));
  $("models").hidden = models.length < 2;
  $("title").hidden = models.length > 1;
  if (models.length) chooseModel((model() ?? models[0]).id);
  else notify("This server has no model that can chat.");
}

function chooseModel(id) {
  if (id !== modelId) setOldest(0);  // its context may be larger
  document.title = $("title").textContent = $("models").value = modelId = id;
  $("attach").hidden = !takesImages();
  const isBlind = !takesImages() && chat.turns.some(turn => turn.images.length);
  notify(isBlind ? "This model does not take images, so it sees only the text of this chat." : "");
}

function showSettings(shown) {
  $("settings").hidden = !shown;
  $("toggle").ariaExpanded = shown;
}

// Events

$("log").onclick = ({target}) => {
  ACTIONS[target.dataset.action]?.(views.find(view => view.element.contains(target)), target);
};
// Send turns into Stop, which the second half of a double click must not press.
$("send").onclick = event => {
  if (event.detail > 1) return;
  if (running) running.abort();
  else send();
  if (!matchMedia("(pointer: coarse)").matches) $("message").focus();
};
// Safari ends a composition before the key that ended it arrives, with the code 229.
const isComposing = event => event.isComposing || event.keyCode === 229;
$("message").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  // A phone's keyboard has no other way to begin a line.
  if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  send();
};
document.onkeydown = event => {
  if (event.key !== "Escape" || isComposing(event)) return;
  if (running) running.abort();
  else stopEditing();
};
$("cancel").onclick = stopEditing;
$("attach").onclick = () => $("files").click();
$("files").onchange = () => attach($("files").files).then(() => $("files").value = "");
// Office programs put a picture of the text beside the text.
$("message").onpaste = ({clipboardData}) => {
  if (!clipboardData.types.includes("text/plain") || !clipboardData.types.includes("text/html")) attach(clipboardData.files);
};
document.ondragover = document.ondrop = event => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();  // or the browser would leave the chat to show the file
  if (event.type === "drop") attach(event.dataTransfer.files);
};
$("clear").onclick = () => {
  if (chat.turns.length) previousChat = chat;
  showChat({turns: [], oldest: 0});
  notify("");
  save();
  $("message").focus();
};
$("restore").onclick = () => {
  showChat(previousChat);
  save();
};
$("models").onchange = () => chooseModel($("models").value);
$("toggle").onclick = () => showSettings($("settings").hidden);
$("login").onsubmit = async event => {
  event.preventDefault();
  await loadModels();
  if ($("login").hidden) $("message").focus();
};
// A phone may discard a hidden tab without another event.
document.onvisibilitychange = window.onpagehide = save;

const stored = loadState();
if (stored) {
  if (stored.isRunning && stored.chat.turns.length) stored.chat.turns.at(-1).note = "Stopped";
  for (const id of FIELDS) $(id).value = stored.fields[id];
  modelId = stored.modelId;
  setDraft(stored.draft);
  showChat(stored.chat);
}
loadModels();
