// Small things that every part of the page does with its elements.

export const $ = (selector, within = document) => within.querySelector(selector);

export const fromTemplate = (id) => document.importNode($(`template#${id}`).content.firstElementChild, true);

/** Tells a screen reader. */
export function announce(text) {
  $("#spoken").textContent = text;
}

/** Shows a line above the message box, with a button for `action` if there is one. */
export function notify(text, label, action) {
  const notice = $("#notice");
  notice.hidden = false;
  $("span", notice).textContent = text;
  Object.assign($(".action", notice), { textContent: label, hidden: !action });
  $(".action", notice).onclick = () => {
    dismiss();
    action();
  };
}

export function dismiss() {
  $("#notice").hidden = true;
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

export const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

/** Makes a text area grow with its text, and Enter send its form. On a phone, Enter adds a line. */
export function makeMessageBox(textarea) {
  textarea.addEventListener("input", () => fitHeight(textarea));
  textarea.addEventListener("keydown", (event) => {
    const composing = event.isComposing || event.keyCode === 229; // this Enter picks an input method's word
    if (event.key === "Enter" && !event.shiftKey && !composing && hasKeyboard()) {
      event.preventDefault();
      textarea.form.requestSubmit();
    }
  });
}

export async function copy(text, button) {
  try {
    await (navigator.clipboard ? navigator.clipboard.writeText(text) : copyByCommand(text));
  } catch {
    return notify("The browser did not allow copying. Select the text, and copy it by hand.");
  }
  announce("Copied.");
  $("use", button).setAttribute("href", "#i-done");
  setTimeout(() => $("use", button).setAttribute("href", "#i-copy"), 1500);
}

/** A page that comes by plain HTTP from another machine, as to a phone, has no `navigator.clipboard`. */
function copyByCommand(text) {
  const focused = document.activeElement;
  const box = Object.assign(document.createElement("textarea"), { value: text, readOnly: true, className: "unseen" });
  document.body.append(box);
  box.select();
  const copied = document.execCommand("copy");
  box.remove();
  focused.focus();
  if (!copied) throw new Error("not copied");
}

$("#notice .dismiss").onclick = dismiss;
for (const button of document.querySelectorAll("dialog .cancel")) {
  button.onclick = () => button.closest("dialog").close("");
}
