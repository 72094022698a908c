// What the browser keeps. Each conversation is an item of its own, so that tabs do not undo each other's work.

import { notify } from "./elements.js";

export const PREFIX = `cera-wgpu:${location.pathname}:`;
const CONVERSATION = "conversation:";

export const newId = () => Date.now().toString(36) + Math.random().toString(36).slice(2, 8);

/** `area` is "localStorage", or "sessionStorage" for what ends with the tab. */
export function read(name, area = "localStorage") {
  try {
    return JSON.parse(window[area].getItem(PREFIX + name));
  } catch {
    return null;
  }
}

/** Null removes the item. */
export function write(name, value, area = "localStorage") {
  try {
    if (value === null) window[area].removeItem(PREFIX + name);
    else window[area].setItem(PREFIX + name, JSON.stringify(value));
  } catch {
    notify("The browser's storage is full or turned off, so this will not survive a reload. Deleting old conversations makes room.");
  }
}

export const readConversation = (id) => read(CONVERSATION + id);
export const saveConversation = (conversation) => write(CONVERSATION + conversation.id, conversation);
export const deleteConversation = (id) => write(CONVERSATION + id, null);

/** The latest first. */
export function readConversations() {
  try {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(PREFIX + CONVERSATION));
    const conversations = names.map((name) => read(name.slice(PREFIX.length)));
    return conversations.filter((each) => each?.messages?.length).sort((a, b) => b.updated - a.updated);
  } catch {
    return [];
  }
}

/** Calls `changed(id)` when another tab saves or deletes a conversation. */
export function watchConversations(changed) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX + CONVERSATION)) changed(key.slice((PREFIX + CONVERSATION).length));
  });
}
