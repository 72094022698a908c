// Asks for a conversation's next reply, and fills it in as it comes.

import { imageUrl } from "./images.js";
import { chatChunks } from "./server.js";
import { saveConversation } from "./storage.js";

const SAVE_EVERY = 1000; // milliseconds

/** For each conversation's id whose reply is coming: the conversation, and what stops the reply. */
export const running = new Map();

async function inRequest({ role, content, images }) {
  if (!images?.length) return { role, content };
  const parts = (await Promise.all(images.map(imageUrl))).map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: content.trim() ? [...parts, { type: "text", text: content }] : parts };
}

function history({ messages, settings }) {
  // A message that was refused is left out, or it would have every later one refused too.
  const refused = (message) => message?.error && !message.content;
  const kept = messages.filter((message, i) => !refused(message) && !refused(messages[i + 1]));
  const said = kept.filter(({ content, images }) => content || images?.length); // a reply can be stopped before its first word
  const system = settings.system ? [{ role: "system", content: settings.system }] : [];
  return [...system, ...said];
}

/** Adds a reply to the conversation at once, and calls `changed(reply)` whenever it grows or ends. */
export async function addReply(conversation, changed) {
  const { system, ...sampling } = conversation.settings;
  const earlier = history(conversation);
  const reply = { role: "assistant", content: "", reasoning: "", model: conversation.model };
  const controller = new AbortController();
  conversation.messages.push(reply);
  conversation.updated = Date.now();
  running.set(conversation.id, { conversation, controller });
  saveConversation(conversation);
  let first, last;
  let saved = performance.now();
  try {
    const body = { model: reply.model, messages: await Promise.all(earlier.map(inRequest)), ...sampling };
    for await (const { choices, usage } of chatChunks(body, controller.signal)) {
      const now = performance.now();
      for (const { delta, finish_reason } of choices) {
        reply.content += delta.content ?? "";
        reply.reasoning += delta.reasoning_content ?? "";
        reply.finish = finish_reason;
        if (reply.content || reply.reasoning) [first, last] = [first ?? now, now];
        if (delta.reasoning_content) reply.reasoningSeconds = (now - first) / 1000;
      }
      if (usage) reply.tokens = usage.completion_tokens;
      // The first token comes out of the prompt's pass, so it does not count toward the rate.
      if (usage && last > first) reply.rate = (reply.tokens - 1) / ((last - first) / 1000);
      if (now - saved > SAVE_EVERY) {
        saveConversation(conversation);
        saved = now;
      }
      changed(reply);
    }
  } catch (error) {
    if (!controller.signal.aborted) reply.error = error.message;
  }
  // Unless the conversation was deleted meanwhile.
  if (running.delete(conversation.id)) saveConversation(conversation);
  changed(reply);
}

export const stopReply = (id) => running.get(id)?.controller.abort();

addEventListener("pagehide", () => {
  for (const { conversation, controller } of running.values()) {
    controller.abort();
    saveConversation(conversation);
  }
});
