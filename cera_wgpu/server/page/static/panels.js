// What surrounds the messages: the list of conversations, the settings, and scrolling.

import { $, fromTemplate } from "./elements.js";
import { readConversations } from "./storage.js";

export const titleOf = (conversation) =>
  conversation.messages[0].content.trim().replace(/\s+/g, " ").slice(0, 80) || "Image";

export function listConversations(currentId, remove) {
  const items = readConversations().map((conversation) => {
    const item = fromTemplate("conversation");
    const title = titleOf(conversation);
    Object.assign($("a", item), { href: `#${conversation.id}`, textContent: title, title });
    $("a", item).setAttribute("aria-current", conversation.id === currentId);
    $("button", item).setAttribute("aria-label", `Delete “${title}”`);
    $("button", item).onclick = () => remove(conversation.id);
    return item;
  });
  $("#conversations").replaceChildren(...items);
}

/** On a narrow screen, the list of conversations covers the page. */
export function showSidebar(shown) {
  if ($("main").inert === shown) return;
  document.body.classList.toggle("sidebar-shown", shown);
  $("main").inert = shown;
  $("#open-sidebar").setAttribute("aria-expanded", shown);
  $(shown ? "#close-sidebar" : "#open-sidebar").focus();
}

$("#open-sidebar").onclick = () => showSidebar(true);
$("#close-sidebar").onclick = $("#shade").onclick = $("#conversations").onclick = () => showSidebar(false);
matchMedia("(max-width: 760px)").onchange = () => showSidebar(false);

/** `save(settings)` gets the fields that are filled in. All but `system` have the names that a request has. */
export function editSettings(settings, save) {
  const form = $("#settings form");
  const fields = [...form.elements].filter((field) => field.name);
  for (const field of fields) field.value = settings[field.name] ?? "";
  form.onsubmit = () => {
    const filled = fields.filter((field) => field.value.trim());
    save(Object.fromEntries(filled.map(({ name, type, value }) => [name, type === "number" ? Number(value) : value])));
  };
  $("#settings").showModal();
}

// The view follows a growing reply, until the reader scrolls up.
const scroller = $("#scroller");
let following = true;
let lastTop = 0;

export function scrollToLatest() {
  following = $("#latest").hidden = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

scroller.onscroll = () => {
  const atEnd = scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop < 8;
  following = $("#latest").hidden = atEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
$("#latest").onclick = scrollToLatest;
const sizes = new ResizeObserver(() => following && scrollToLatest());
sizes.observe($("#messages"));
sizes.observe(scroller);
