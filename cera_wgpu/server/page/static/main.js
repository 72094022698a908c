// The open conversation, and what the user can do with it. The URL's fragment holds its id.

import { $, announce, dismiss, fitHeight, hasKeyboard, makeMessageBox, notify } from "./elements.js";
import { deleteUnusedImages, hasAttached, imagesRead, takeAttached } from "./images.js";
import { ReplyView, UserView } from "./messages.js";
import { editSettings, listConversations, scrollToLatest, showSidebar, titleOf } from "./panels.js";
import { addReply, running, stopReply } from "./replying.js";
import { chatModels } from "./server.js";
import { deleteConversation, newId, read, readConversation, saveConversation, watchConversations, write } from "./storage.js";

const draft = $("#draft");
const views = new WeakMap(); // of messages
let conversation = newConversation();
let models = [];

const isBusy = () => running.has(conversation.id);

function newConversation() {
  return { id: newId(), messages: [], model: read("model"), settings: read("settings") ?? {} };
}

function openConversation() {
  const id = location.hash.slice(1);
  conversation = running.get(id)?.conversation ?? readConversation(id) ?? newConversation();
  showAll();
  scrollToLatest();
}

function focusDraft() {
  if (hasKeyboard()) draft.focus(); // on a phone, that would cover the reply with the keyboard
}

function viewOf(message) {
  if (!views.has(message)) {
    const resend = (content) => replaceFrom(message, [{ ...message, content }]);
    const retry = () => replaceFrom(message, []);
    views.set(message, message.role === "user" ? new UserView(message, resend) : new ReplyView(message, retry));
  }
  return views.get(message);
}

function showAll() {
  const { messages, settings } = conversation;
  document.title = messages.length ? `${titleOf(conversation)} · cera-wgpu` : "cera-wgpu";
  $("#welcome").hidden = messages.length > 0;
  $("#messages").replaceChildren(...messages.map((message) => viewOf(message).element));
  $("#open-settings").classList.toggle("changed", Object.keys(settings).length > 0);
  showModel();
  showState();
  listConversations(conversation.id, remove);
}

function showState() {
  const { messages } = conversation;
  const stopHadFocus = document.activeElement === $("#stop");
  messages.forEach((message) => viewOf(message).update(isBusy(), message === messages.at(-1)));
  $("#send").hidden = isBusy();
  $("#stop").hidden = !isBusy();
  if (stopHadFocus && !isBusy()) focusDraft();
}

function showModel() {
  const model = models.find(({ id }) => id === conversation.model) ?? models[0];
  $("#model").hidden = !model;
  if (!model) return;
  $("#model").value = conversation.model = model.id;
  const context = model.max_model_len ? `, with a context of ${model.max_model_len.toLocaleString("en")} tokens` : "";
  $("#about").textContent = `You are talking to ${model.id}${context}.`;
}

async function loadModels() {
  try {
    models = await chatModels();
    if (!models.length) notify("This server has no model that can chat.");
  } catch (error) {
    notify(error.message, "Try again", () => loadModels().then(openConversation));
  }
  $("#model").replaceChildren(...models.map(({ id }) => new Option(id, id)));
}

function answer() {
  const asked = conversation;
  dismiss();
  addReply(asked, (reply) => {
    if (asked !== conversation) return;
    if (isBusy()) return viewOf(reply).update(true, true);
    showState();
    announce(reply.content);
  });
  history.replaceState(null, "", `#${asked.id}`);
  showAll();
  scrollToLatest();
  focusDraft();
}

/** Puts `replacements` in place of a message and all that follow it, and asks for a reply. */
function replaceFrom(message, replacements) {
  if (isBusy()) return;
  const before = structuredClone(conversation);
  const dropped = conversation.messages.splice(conversation.messages.indexOf(message), Infinity, ...replacements);
  answer();
  if (dropped.length > 2) notify("The later messages were replaced.", "Undo", () => restore(before));
}

/** Ends a running reply without saving it. */
function abandon(id) {
  stopReply(id);
  running.delete(id);
}

function restore(earlier) {
  abandon(earlier.id);
  saveConversation(earlier);
  history.replaceState(null, "", `#${earlier.id}`);
  openConversation();
}

function remove(id) {
  const deleted = readConversation(id);
  abandon(id);
  deleteConversation(id);
  if (id === conversation.id) startNew();
  else listConversations(conversation.id, remove);
  notify("The conversation was deleted.", "Undo", () => restore(deleted));
  focusDraft();
}

function startNew() {
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  showSidebar(false);
  openConversation();
  focusDraft();
}

/** Changes the model or the settings, of this conversation and of new ones. */
function choose(name, value) {
  conversation[name] = value;
  write(name, value);
  if (conversation.messages.length) saveConversation(conversation);
  showAll();
}

function setDraft(text) {
  draft.value = text;
  fitHeight(draft);
  write("draft", text, "sessionStorage");
}

$("#composer").onsubmit = async (event) => {
  event.preventDefault();
  await Promise.all([started, imagesRead()]);
  if (isBusy() || !(draft.value.trim() || hasAttached())) return;
  conversation.messages.push({ role: "user", content: draft.value, images: takeAttached() });
  setDraft("");
  answer();
};
$("#stop").onclick = () => stopReply(conversation.id);
$("#new").onclick = startNew;
$("#model").onchange = ({ target }) => choose("model", target.value);
$("#open-settings").onclick = () => editSettings(conversation.settings, (settings) => choose("settings", settings));

makeMessageBox(draft);
draft.oninput = () => write("draft", draft.value, "sessionStorage");
draft.onkeydown = (event) => {
  const last = conversation.messages.findLast(({ role }) => role === "user");
  if (event.key === "ArrowUp" && !draft.value && last && !isBusy()) {
    event.preventDefault();
    viewOf(last).edit();
  }
};
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing || $("dialog[open]")) return;
  if ($("main").inert) showSidebar(false);
  else stopReply(conversation.id);
});
addEventListener("hashchange", () => {
  openConversation();
  focusDraft();
});
watchConversations((id) => {
  if (id === conversation.id && !isBusy()) openConversation();
  else listConversations(conversation.id, remove);
});

draft.value ||= read("draft", "sessionStorage") ?? "";
fitHeight(draft);
deleteUnusedImages().catch(() => {}); // not at once when a conversation is deleted, since that can be undone
// The models come first, since that asks for the key, which formatting the messages needs.
const started = loadModels().then(openConversation);
