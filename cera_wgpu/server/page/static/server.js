// Requests to the server. Each failure becomes an Error whose message can be shown as it is.

import { $ } from "./elements.js";
import { read, write } from "./storage.js";

let key = read("key", "sessionStorage") ?? read("key");
let asking = null; // requests that need the key at the same time share one dialog

/** Resolves to whether a key was given. */
function askForKey() {
  asking ??= new Promise((resolve) => {
    const dialog = $("#key");
    const fields = $("form", dialog).elements;
    $(".error", dialog).hidden = !key;
    dialog.returnValue = fields.key.value = "";
    dialog.onclose = () => {
      if (dialog.returnValue) {
        key = fields.key.value.trim();
        write("key", key, "sessionStorage");
        write("key", fields.remember.checked ? key : null);
      }
      asking = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  });
  return asking;
}

function inWords(error) {
  if (error.code === "context_length_exceeded") {
    return `This conversation is too long for the model. Shorten your message, or start a new chat. (${error.message})`;
  }
  return `The server says: ${error.message}`;
}

async function request(path, body, { signal, mayAsk = true } = {}) {
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    if (mayAsk && (await askForKey())) return request(path, body, { signal });
    throw new Error("This server needs its API key.");
  }
  const error = (await response.json().catch(() => null))?.error;
  throw new Error(error?.message ? inWords(error) : `The server answered with HTTP status ${response.status}.`);
}

export async function chatModels() {
  const { data } = await (await request("v1/models")).json();
  return data.filter((model) => model.capabilities?.includes("chat") ?? true);
}

export async function markdownToHtml(text) {
  return (await (await request("markdown", { text }, { mayAsk: false })).json()).html;
}

/** Yields the chunks of a chat completion. */
export async function* chatChunks(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", streamed, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection to the server broke before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(inWords(chunk.error));
      yield chunk;
    }
  }
}
