// Shows a growing text as Markdown. The server formats it, and escapes any HTML in it.

import { $, copy, fromTemplate } from "./elements.js";
import { markdownToHtml } from "./server.js";

const SHORTEST_PAUSE = 60; // milliseconds
const CHARACTERS_PER_MILLISECOND = 25; // of pause, so that formatting takes little from a running model

// The content security policy lets no other code on the page turn a string into HTML.
const rules = { createHTML: (html) => html };
const policy = window.trustedTypes?.createPolicy("markdown", rules) ?? rules;

function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = policy.createHTML(html);
  const blocks = document.importNode(template.content, true);
  for (const link of blocks.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  for (const pre of blocks.querySelectorAll("pre")) {
    const figure = fromTemplate("code");
    $("span", figure).textContent = $("code", pre).className.replace("language-", "");
    pre.replaceWith(figure);
    figure.append(pre);
  }
  for (const block of blocks.children) block.dir = block.matches("figure") ? "ltr" : "auto";
  return [...blocks.children];
}

function plain(text) {
  return [Object.assign(document.createElement("p"), { className: "plain", textContent: text })];
}

export class MarkdownView {
  #element;
  #wanted = "";
  #shown = "";
  #busy = false;

  constructor(element) {
    this.#element = element;
    element.onclick = ({ target }) => {
      const button = target.closest(".copy-code");
      if (button) copy($("code", button.closest("figure")).textContent.replace(/\n$/, ""), button);
    };
  }

  async show(text) {
    this.#wanted = text;
    if (this.#busy) return;
    this.#busy = true;
    while (this.#shown !== this.#wanted) {
      const next = (this.#shown = this.#wanted);
      this.#replace(await markdownToHtml(next).then(parse, () => plain(next)));
      await new Promise((resolve) => setTimeout(resolve, SHORTEST_PAUSE + next.length / CHARACTERS_PER_MILLISECOND));
    }
    this.#busy = false;
  }

  /** Leaves the blocks that have not changed, and with them what the reader has selected. */
  #replace(blocks) {
    const old = [...this.#element.children];
    blocks.forEach((block, i) => {
      if (!old[i]) this.#element.append(block);
      else if (!old[i].isEqualNode(block)) old[i].replaceWith(block);
    });
    for (const block of old.slice(blocks.length)) block.remove();
  }
}
