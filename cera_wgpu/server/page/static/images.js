// Images. A message holds only their ids: they are too large for localStorage, and are kept in IndexedDB.

import { $, fromTemplate, notify } from "./elements.js";
import { PREFIX, newId, readConversations } from "./storage.js";

// Every request holds all of a conversation's images, so a large one is made smaller.
const LONGEST_SIDE = 2048; // pixels
const LARGEST_KEPT = 1 << 20; // bytes

const urls = new Map(); // of the images that were attached in this tab, by id

const finished = (request) => new Promise((resolve, reject) => {
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

async function inStore(work) {
  const opening = indexedDB.open(`${PREFIX}images`);
  opening.onupgradeneeded = () => opening.result.createObjectStore("images");
  const database = await finished(opening);
  const transaction = database.transaction("images", "readwrite");
  const request = work(transaction.objectStore("images"));
  database.close();
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

/** Resolves to a data URL. */
export async function imageUrl(id) {
  const url = urls.get(id) ?? (await inStore((store) => store.get(id)).catch(() => null));
  if (!url) throw new Error("An image of this conversation is no longer in this browser. Start a new chat.");
  return url;
}

export async function deleteUnusedImages() {
  const stored = await inStore((store) => store.getAllKeys());
  const used = new Set(readConversations().flatMap(({ messages }) => messages.flatMap(({ images }) => images ?? [])));
  await inStore((store) => stored.filter((id) => !used.has(id)).forEach((id) => store.delete(id)));
}

async function dataUrl(file) {
  const picture = await createImageBitmap(file);
  const scale = Math.min(1, LONGEST_SIDE / Math.max(picture.width, picture.height));
  if (scale === 1 && file.size <= LARGEST_KEPT && ["image/png", "image/jpeg"].includes(file.type)) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    return new Promise((resolve, reject) => {
      Object.assign(reader, { onload: () => resolve(reader.result), onerror: reject });
    });
  }
  const [width, height] = [picture.width, picture.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(picture, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", 0.92);
}

// The images of the message that is being written.
const tray = $("#attached");
let attaching = Promise.resolve();

async function attach(file) {
  const url = await dataUrl(file).catch(() => null);
  if (!url) return notify(`${file.name} is not an image that this browser can read. Try a PNG or JPEG file.`);
  const item = fromTemplate("attachment");
  Object.assign($("img", item), { src: url, alt: file.name });
  $("button", item).setAttribute("aria-label", `Remove ${file.name}`);
  $("button", item).onclick = () => {
    item.remove();
    $("#attach").focus();
  };
  tray.append(item);
}

function attachAll(files) {
  for (const file of files) attaching = attaching.then(() => attach(file));
}

/** Resolves when the chosen files have been read. */
export const imagesRead = () => attaching;

export const hasAttached = () => tray.children.length > 0;

/** Empties the tray, and returns the ids of its images. */
export function takeAttached() {
  const ids = [...tray.querySelectorAll("img")].map(({ src }) => {
    const id = newId();
    urls.set(id, src);
    inStore((store) => store.put(src, id)).catch(() => {
      notify("The browser's storage is full or turned off, so this image will not survive a reload.");
    });
    return id;
  });
  tray.replaceChildren();
  return ids;
}

$("#attach").onclick = () => $("#files").click();
$("#files").onchange = ({ target }) => {
  attachAll(target.files);
  target.value = "";
};
$("#draft").onpaste = (event) => {
  // Cells or paragraphs that were copied from an office program also come with a picture of themselves.
  const { files, types } = event.clipboardData;
  if (!files.length || (types.includes("text/html") && event.clipboardData.getData("text/plain"))) return;
  event.preventDefault();
  attachAll(files);
};
for (const name of ["dragover", "dragleave", "drop"]) {
  addEventListener(name, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    $("#composer").classList.toggle("target", name === "dragover");
    if (name === "drop") attachAll(event.dataTransfer.files);
  });
}
