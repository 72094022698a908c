// The views of messages. `update(busy, last)` is told whether a reply is coming, and whether this message is last.

import { $, copy, fitHeight, fromTemplate, makeMessageBox } from "./elements.js";
import { imageUrl } from "./images.js";
import { MarkdownView } from "./markdown.js";

export class UserView {
  element = fromTemplate("user");
  #message;

  /** `resend(text)` takes the edited message. */
  constructor(message, resend) {
    this.#message = message;
    const form = $("form", this.element);
    const box = $("textarea", form);
    $(".text", this.element).textContent = message.content;
    for (const id of message.images) {
      const image = $(".images", this.element).appendChild(Object.assign(new Image(), { alt: "Attached image" }));
      imageUrl(id).then((url) => (image.src = url), () => (image.alt = "An image that is no longer in this browser"));
    }
    $(".copy", this.element).onclick = (event) => copy(message.content, event.currentTarget);
    $(".edit", this.element).onclick = () => this.edit();
    $(".cancel", form).onclick = () => this.#closeEditor();
    makeMessageBox(box);
    form.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && this.#closeEditor());
    form.onsubmit = (event) => {
      event.preventDefault();
      if (!box.value.trim() && !message.images.length) return;
      this.#closeEditor();
      resend(box.value);
    };
  }

  edit() {
    const box = $("textarea", this.element);
    box.form.hidden = false;
    box.value = this.#message.content;
    fitHeight(box);
    box.focus();
  }

  #closeEditor() {
    $("form", this.element).hidden = true;
    $(".edit", this.element).focus();
  }

  update(busy) {
    for (const button of this.element.querySelectorAll(".edit, .primary")) button.disabled = busy;
  }
}

export class ReplyView {
  element = fromTemplate("assistant");
  #text = new MarkdownView($(".text", this.element));
  #reasoning = $("details div", this.element).appendChild(new Text());
  #reply;

  constructor(reply, retry) {
    this.#reply = reply;
    $(".copy", this.element).onclick = (event) => copy(reply.content, event.currentTarget);
    $(".retry", this.element).onclick = retry;
  }

  update(busy, last) {
    const { content, reasoning, reasoningSeconds, error } = this.#reply;
    const coming = busy && last;
    const seconds = Math.max(1, Math.round(reasoningSeconds));
    this.element.setAttribute("aria-busy", coming);
    this.#text.show(content);
    this.#reasoning.appendData(reasoning.slice(this.#reasoning.length));
    $("details", this.element).hidden = !reasoning.trim();
    $("summary", this.element).textContent = coming && !content ? "Reasoning…" : `Reasoned for ${seconds} s`;
    Object.assign($(".error", this.element), { hidden: !error, textContent: error ?? "" });
    $(".copy", this.element).hidden = !content;
    $(".retry", this.element).disabled = busy;
    $(".facts", this.element).textContent = coming ? "" : facts(this.#reply);
  }
}

function facts({ model, tokens, rate, finish, error }) {
  return [
    !finish && !error && "Stopped",
    finish === "length" && "Cut off at the length limit",
    rate && `${rate.toFixed(1)} tokens/s`,
    tokens && `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
    model?.split("/").pop(),
  ].filter(Boolean).join(" · ");
}
