// Draws the turns. Text only ever becomes text nodes, and what is on the screen is changed in place, so a selection lasts.
"use strict";

const $ = id => document.getElementById(id);
const picture = src => Object.assign(new Image(), {src, alt: "An attached image"});

// Makes the children of `parent`, from the one at `from`, match these trees.
function patch(parent, trees, from = 0) {
  let old = parent.childNodes[from] ?? null;
  for (const tree of trees) {
    const isText = typeof tree === "string";
    let now = old;
    if (old?.localName !== tree.tag || !old || (!isText && old.className !== (tree.attributes.class ?? ""))) {
      now = isText ? new Text() : document.createElement(tree.tag);
      if (old) old.replaceWith(now);
      else parent.append(now);
    }
    if (isText) {
      patchText(now, tree);
    } else {
      for (const [name, value] of Object.entries(tree.attributes)) {
        if (now.getAttribute(name) !== value) now.setAttribute(name, value);
      }
      patch(now, tree.children);
    }
    old = now.nextSibling;
  }
  while (old?.nextSibling) old.nextSibling.remove();
  old?.remove();
}

function patchText(textNode, text) {
  const old = textNode.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  textNode.replaceData(same, old.length - same, text.slice(same));
}

// Shows a text that grows. More text can change only the last two blocks, so the others are never parsed again.
class MarkdownView {
  #element;
  #length = 0;   // of the text shown
  #settled = 0;  // how many blocks are final
  #tail = "";    // the text after those

  constructor(element) {
    this.#element = element;
  }

  // `text` extends the last one, or is empty.
  show(text) {
    if (text.length === this.#length) return;
    if (!text) [this.#settled, this.#tail] = [0, ""];
    const lines = (this.#tail + text.slice(this.#length).replaceAll("\r", "")).split("\n");
    const blocks = parseBlocks(lines), settled = Math.max(0, blocks.length - 2);
    patch(this.#element, blocks, this.#settled);
    this.#length = text.length;
    this.#settled += settled;
    this.#tail = lines.slice(settled && blocks[settled].start).join("\n");
  }
}

// A turn is {text, images, reasoning, reply, note, error, unfinished}: a message, and what came of it.
class TurnView {
  element = $("turn").content.firstElementChild.cloneNode(true);
  #reasoning = new MarkdownView(this.#find(".reasoning"));
  #reply = new MarkdownView(this.#find(".reply"));
  #timer = null;
  #drawingTime = 0;

  constructor(turn) {
    this.turn = turn;
    this.#find(".user").append(...turn.images.map(picture), turn.text);
    this.#draw();
  }

  // Draws at once. The chat follows the reply, unless the reader has scrolled up or is selecting.
  draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const start = performance.now(), box = $("scroller"), selection = getSelection();
    const isSelecting = !selection.isCollapsed && box.contains(selection.anchorNode);
    const follows = !isSelecting && box.scrollHeight - box.scrollTop - box.clientHeight < 24;
    this.#draw();
    const end = box.scrollHeight;  // which also has the layout done now, so that it is timed
    if (follows) box.scrollTop = end;
    this.#drawingTime = performance.now() - start;
  }

  // Drawing gets at most a fifth of the time, so its total grows no faster than the reply, even in one huge block.
  drawSoon() {
    this.#timer ??= setTimeout(() => this.draw(), Math.max(25, 4 * this.#drawingTime));
  }

  #draw() {
    const {reasoning, reply, note, error, unfinished} = this.turn;
    this.#reasoning.show(reasoning);
    this.#reply.show(reply);
    this.#find("details").hidden = !reasoning.trim();
    this.#find("[data-action=copy]").hidden = !reply;
    this.#find("[data-action=resume]").hidden = !(unfinished && (reply || reasoning));
    patch(this.#find("[data-action=regenerate]"), [error ? "Try again" : "Regenerate"]);
    patch(this.#find(".error"), error ? [error] : []);
    patch(this.#find(".note"), [note]);
    this.element.classList.toggle("unanswered", isUnanswered(this.turn));
  }

  #find(selector) {
    return this.element.querySelector(selector);
  }
}

// Such a turn is left out of later requests, since it may be the cause of its own failure.
const isUnanswered = turn => Boolean(turn.error) && !turn.reply;

async function copy(text, button) {
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {  // that interface is missing on plain HTTP, other than on localhost
    document.oncopy = event => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    isCopied = document.execCommand("copy");
    document.oncopy = null;
  }
  button.textContent = isCopied ? "Copied" : "Not copied";
  setTimeout(() => button.textContent = "Copy", 1500);
}
