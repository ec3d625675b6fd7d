// Parses Markdown into plain trees: a node is a string, or {tag, attributes, children}.
// It follows CommonMark with GitHub's tables, except that HTML stays text, images become links, and line breaks are kept.
"use strict";

const DEEPEST = 24;  // of blocks in blocks, and of spans in spans
const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const UNDERLINE = /^ {0,3}(?:(={2,})|-{2,})[ \t]*$/;
const RULE = /^ {0,3}([-*_])(?:[ \t]*\1){2,}[ \t]*$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^ {0,3}(?:([-+*])|(\d{1,9})([.)]))(?: {1,4}(?! )|[ \t]|$)/;

const node = (tag, children = [], attributes = {}) => ({tag, attributes, children});
const prose = (tag, text, attributes) => node(tag, parseSpans(text.trim()), {dir: "auto", ...attributes});
const isBlank = line => !/\S/.test(line);

// The line without that many columns of indentation, or null if it has fewer.
function dedented(line, columns) {
  let at = 0, column = 0;
  for (; column < columns && (line[at] === " " || line[at] === "\t"); at++) {
    column += line[at] === " " ? 1 : 4 - column % 4;
  }
  return column >= columns ? line.slice(at) : isBlank(line) ? "" : null;
}

// Each block, with the index of its first line as `start`.
function parseBlocks(lines, depth = 0) {
  const readers = depth < DEEPEST ? [indented, fenced, heading, rule, quote, list, table, paragraph] : [paragraph];
  const blocks = [];
  for (let start = 0; start < lines.length;) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    let found;
    readers.some(read => found = read(lines, start, depth + 1));
    blocks.push({...found.block, start});
    start = found.end;
  }
  return blocks;
}

// Whether a paragraph ends before this line.
function interrupts(lines, at) {
  const line = lines[at], item = ITEM.exec(line);
  if (isBlank(line) || [FENCE, HEADING, RULE, QUOTE].some(pattern => pattern.test(line))) return true;
  return item ? (item[2] ?? "1") === "1" && !isBlank(line.slice(item[0].length)) : Boolean(alignments(lines, at));
}

// Whether this line continues the paragraph of a quote or a list item, although it lacks the mark or the indentation.
const isLazy = (lines, at, inner) => !isBlank(inner.at(-1)) && !FENCE.test(inner.at(-1))
  && !ITEM.test(lines[at]) && !interrupts(lines, at);

// Each reader returns the block that begins at `start` and the index of the line after it, or nothing.

function codeBlock(lines, language) {
  const bar = node("div", [node("span", [language]), node("button", ["Copy"], {"data-action": "copyCode"})]);
  return node("div", [bar, node("pre", [node("code", [lines.join("\n")])])], {class: "code"});
}

function indented(lines, start) {
  let end = start;
  while (end < lines.length && dedented(lines[end], 4) !== null) end++;
  while (end > start && isBlank(lines[end - 1])) end--;
  return end > start && {block: codeBlock(lines.slice(start, end).map(line => dedented(line, 4)), ""), end};
}

function fenced(lines, start) {
  const [, indent, fence, language] = FENCE.exec(lines[start]) ?? [];
  if (!fence) return;
  const closes = line => FENCE.exec(line)?.[2].startsWith(fence) && !FENCE.exec(line)[3];
  let end = start + 1;
  while (end < lines.length && !closes(lines[end])) end++;
  const code = lines.slice(start + 1, end).map(line => dedented(line, indent.length) ?? line.trimStart());
  return {block: codeBlock(code, language), end: end + 1};
}

function heading(lines, start) {
  const [mark, level] = HEADING.exec(lines[start]) ?? [];
  const text = mark && lines[start].slice(mark.length).trimEnd().replace(/ #+$/, "");
  return mark && {block: prose(`h${level.length}`, text), end: start + 1};
}

function rule(lines, start) {
  return RULE.test(lines[start]) && {block: node("hr"), end: start + 1};
}

function quote(lines, start, depth) {
  if (!QUOTE.test(lines[start])) return;
  const inner = [];
  let end = start;
  while (end < lines.length && (QUOTE.test(lines[end]) || isLazy(lines, end, inner))) {
    inner.push(lines[end++].replace(QUOTE, ""));
  }
  return {block: node("blockquote", parseBlocks(inner, depth)), end};
}

function list(lines, start, depth) {
  const first = ITEM.exec(lines[start]), kind = item => item[1] ?? item[3], items = [];
  if (!first) return;
  let end = start;
  for (let item; (item = ITEM.exec(lines[end] ?? "")) && kind(item) === kind(first) && !RULE.test(lines[end]);) {
    const width = Math.max(item[0].length, item[0].trimEnd().length + 1), inner = [lines[end].slice(width)];
    while (++end < lines.length) {
      const line = dedented(lines[end], width);
      if (line === null && !isLazy(lines, end, inner)) break;
      inner.push(line ?? lines[end]);
    }
    items.push(node("li", parseBlocks(inner, depth)));
  }
  return {block: first[1] ? node("ul", items) : node("ol", items, {start: String(Number(first[2]))}), end};
}

const cells = line => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/)
  .map(cell => cell.trim().replaceAll("\\|", "|"));

// Of the columns, if a table begins at this line.
function alignments(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("|")) return;
  const marks = cells(lines[at + 1]);
  if (marks.length !== cells(lines[at]).length || !marks.every(mark => /^:?-+:?$/.test(mark))) return;
  return marks.map(mark => !mark.endsWith(":") ? "" : mark.startsWith(":") ? "center" : "right");
}

function table(lines, start) {
  const aligned = alignments(lines, start);
  if (!aligned) return;
  const row = (tag, line) => node("tr", cells(line).map((cell, i) => prose(tag, cell, {class: aligned[i] ?? ""})));
  const rows = [];
  let end = start + 2;
  while (end < lines.length && !interrupts(lines, end)) rows.push(row("td", lines[end++]));
  const parts = [node("thead", [row("th", lines[start])]), node("tbody", rows)];
  return {block: node("div", [node("table", parts)], {class: "table"}), end};
}

function paragraph(lines, start) {
  let end = start + 1;
  while (end < lines.length && !UNDERLINE.test(lines[end]) && !interrupts(lines, end)) end++;
  const text = lines.slice(start, end).map(line => line.trim()).join("\n");
  const underline = UNDERLINE.exec(lines[end] ?? "");
  return underline ? {block: prose(underline[1] ? "h1" : "h2", text), end: end + 1} : {block: prose("p", text), end};
}

const PARENTHESES = String.raw`\([^\s()]*\)`;
const IN_URL = String.raw`[^\s<>()[\]*"\x60\u3000-\u303f\uff00-\uffef]`;
const SPAN = new RegExp([
  String.raw`\\(?<escaped>[!-'*-/:-@\\^-\x60|~\n])`,
  String.raw`\\[()[\]{}]`,  // LaTeX keeps its backslashes
  "(?<ticks>`+)",
  String.raw`(?<run>\*+|_+|~+)`,
  String.raw`(?<bracket>!?\[)`,
  String.raw`(?<close>\])(?:\((?<target>(?:[^\s()]|${PARENTHESES})*)(?: +"[^"]*")?\))?`,
  String.raw`<(?<angled>https?://[^\s<>]+)>`,
  String.raw`(?<bare>https?://(?:${IN_URL}|${PARENTHESES})+(?<![.,:;!?_~']))`,
].join("|"), "g");

const link = (href, children) => node("a", children, {href, title: href, target: "_blank", rel: "noopener noreferrer"});

// One pass, with a stack of the marks that may yet open a span. Each such mark is also in `out`, as text.
function parseSpans(text) {
  const out = [], unmatched = new Set();
  let openers = [], at = 0;
  const open = opener => openers = [...openers.slice(1 - DEEPEST), {...opener, index: out.push(opener.mark) - 1}];
  const inside = opener => {
    openers.length = openers.indexOf(opener);
    return joined(out.splice(opener.index).slice(1));
  };

  function code(ticks) {
    const runs = /`+/g;
    runs.lastIndex = at;
    for (let run; !unmatched.has(ticks) && (run = runs.exec(text));) {
      if (run[0] !== ticks) continue;
      const content = text.slice(at, run.index);
      at = runs.lastIndex;
      return node("code", [content.replace(/^ (.+) $/s, "$1")]);
    }
    unmatched.add(ticks);
    return ticks;
  }

  function emphasis(run) {
    const size = run.length, sign = run[0], [before, after] = [text[at - size - 1], text[at]].map(characterKind);
    if (sign === "~" ? size !== 2 : size > 3) return out.push(run);
    const opens = after !== "space" && (before !== "word" || (after === "word" && sign !== "_"));
    const closes = before !== "space" && (after !== "word" || (before === "word" && sign !== "_"));
    // CommonMark's rule of three keeps the inner marks of *a**b**c* from closing the outer one.
    const fits = opener => opener.mark[0] === sign && !((opens || opener.closes) && opener.size + size === 3);
    for (let opener; closes && run && (opener = openers.findLast(fits));) {
      const used = Math.min(2, run.length, opener.mark.length), children = inside(opener);
      if (opener.mark.length > used) open({...opener, mark: opener.mark.slice(used)});
      out.push(node(sign === "~" ? "s" : used === 2 ? "strong" : "em", children));
      run = run.slice(used);
    }
    if (opens && run) open({mark: run, size, closes});
    else out.push(run);
  }

  function closeBracket(source, target = "") {
    const opener = openers.findLast(each => each.isBracket);
    if (opener && /^(https?:\/\/|mailto:)/i.test(target)) {
      const children = inside(opener);
      out.push(link(target, children.length ? children : [target]));
      openers = openers.filter(each => !each.isBracket);  // no link holds another
    } else {
      out.push(source);
      openers = openers.filter(each => each !== opener);
    }
  }

  for (let match; SPAN.lastIndex = at, match = SPAN.exec(text);) {
    const {escaped, ticks, run, bracket, close, target, angled, bare} = match.groups, url = angled ?? bare;
    out.push(text.slice(at, match.index));
    at = SPAN.lastIndex;
    if (ticks) out.push(code(ticks));
    else if (run) emphasis(run);
    else if (bracket) open({mark: bracket, isBracket: true});
    else if (close) closeBracket(match[0], target);
    else if (url && !openers.some(each => each.isBracket)) out.push(link(url, [url]));
    else out.push(escaped ?? match[0]);
  }
  return joined([...out, text.slice(at)]);
}

// Only ASCII counts as punctuation, since Chinese and Japanese put no space beside a mark.
function characterKind(character = " ") {
  return isBlank(character) ? "space" : /[!-/:-@[-`{-~]/.test(character) ? "punctuation" : "word";
}

// With neighbouring strings joined, so that a growing text stays one node.
function joined(nodes) {
  const out = [];
  for (const each of nodes.filter(Boolean)) {
    if (typeof each === "string" && typeof out.at(-1) === "string") out[out.length - 1] += each;
    else out.push(each);
  }
  return out;
}
