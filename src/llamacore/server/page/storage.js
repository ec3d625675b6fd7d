// Keeps the page's state in the tab's session storage, which holds about 5 MB.
"use strict";

const STORED = `llamacore chat ${location.pathname}`;  // an application may mount several servers

function loadState() {
  try {
    return JSON.parse(sessionStorage.getItem(STORED));
  } catch {  // the browser may forbid storage
    return null;
  }
}

// Stores as much as fits, and returns a warning if that is not all.
function saveState(state) {
  if (fits(state)) return "";
  const {turns, oldest} = state.chat, warning = "This tab's storage is full, so a reload will lose";
  const texts = turns.map(turn => ({...turn, images: [], text: turn.text || "(an image)"}));
  for (let kept = turns.length; ; kept >>= 1) {
    const dropped = turns.length - kept, chat = {turns: texts.slice(dropped), oldest: Math.max(0, oldest - dropped)};
    if (fits({...state, chat, draft: {...state.draft, images: []}})) {
      return `${warning} ${!dropped ? "the images" : kept ? "the older messages and any images" : "the chat"}.`;
    }
    if (!kept) return "This tab cannot store the chat, so a reload will lose it.";
  }
}

function fits(state) {
  try {
    sessionStorage.setItem(STORED, JSON.stringify(state));
    return true;
  } catch {
    return false;
  }
}
